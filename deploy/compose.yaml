# perfd, Prometheus, Alertmanager and Grafana on one machine. Grafana is then at http://localhost:3000.
#
#   docker compose up                       on a Linux machine with NVIDIA GPUs
#   docker compose --profile simulate up    on any machine, with a simulated cluster
#
# End one profile with `down` before you start the other. The simulate profile first takes about
# half a minute to make two hours of history. Its alerts are real, and go to the same Alertmanager.
#
# Only this machine can reach Grafana, Prometheus and Alertmanager. From another machine, use
# `ssh -L 3000:localhost:3000`. To edit in Grafana, log in as `admin` with the password `admin`.
# A firewall must let Docker's networks reach the host's port 9473.
#
# To add nodes, run perfd's image on each, and list them in prometheus/nodes/nodes.yaml.
# To list the daemon's records, run `docker compose exec perfd perfd runs`.
#
# Set these variables in your shell, or in .env beside this file. Their defaults are below.
#
#   GRAFANA_PORT, PROMETHEUS_PORT, ALERTMANAGER_PORT
#                         The links in alerts always have port 3000.
#   GRAFANA_IMAGE, PROMETHEUS_IMAGE, ALERTMANAGER_IMAGE
#   ALERTMANAGER_CONFIG   Your copy of ../grafana/alertmanager/perfd.yaml, with its receiver filled
#                         in. A relative path starts at this folder.
#   GRAFANA_DASHBOARDS    After an upgrade, `dashboards` also shows the time before the upgrade.
#   PERFD_MAX_MEMORY      The daemon refuses new ranks to stay under this.
#   PERFD_TOKEN, PERFD_ALLOW_FROM
#                         For the daemon. With a token, trainers on this machine need it too.
name: perfd

x-perfd: &perfd
  build:
    context: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-prometheus: &prometheus
  image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
  ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

x-grafana: &grafana
  image: ${GRAFANA_IMAGE:-grafana/grafana:13.2.3}
  restart: unless-stopped
  ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
  environment:
    PERFD_PROMETHEUS_URL: http://prometheus:9090
    GF_AUTH_ANONYMOUS_ENABLED: "true" # view without a login. Only this machine can reach the port
    GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/perfd/dashboards/perfd-fleet.json

services:
  perfd:
    <<: *perfd
    profiles: [gpu]
    network_mode: host # trainers on this machine write over loopback
    restart: unless-stopped
    environment:
      - PERFD_TOKEN
      - PERFD_ALLOW_FROM
      - PERFD_MAX_MEMORY=${PERFD_MAX_MEMORY:-512Mi}
      - PERFD_RECORDS=/var/lib/perfd
    volumes: ["records:/var/lib/perfd"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu, utility] }]

  prometheus:
    <<: *prometheus
    profiles: [gpu]
    restart: unless-stopped
    command: [--config.file=/etc/perfd/prometheus.yaml, --storage.tsdb.path=/prometheus]
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/perfd/prometheus.yaml:ro
      - ./prometheus/nodes:/etc/perfd/targets:ro
      - ../grafana/rules:/etc/perfd/rules:ro
      - prometheus:/prometheus

  simulator-history:
    <<: *perfd
    profiles: [simulate]
    command: [simulate, --history, /tmp/history.om, --hours, "2"]
    healthcheck: { disable: true }
    volumes: ["history:/tmp"]

  simulator:
    <<: *perfd
    profiles: [simulate]
    command: [simulate]
    depends_on:
      simulator-history: { condition: service_completed_successfully }

  # This Prometheus has its own storage, in memory, so that simulated runs never mix with real ones.
  simulator-prometheus:
    <<: *prometheus
    profiles: [simulate]
    entrypoint: [/bin/sh, -ec]
    command:
      - |
        promtool tsdb create-blocks-from openmetrics /history/history.om /simulated
        exec prometheus --config.file=/etc/perfd/prometheus.yaml --storage.tsdb.path=/simulated \
          --query.lookback-delta=1m
    tmpfs: ["/simulated:mode=1777"]
    networks:
      default: { aliases: [prometheus] }
    depends_on:
      simulator-history: { condition: service_completed_successfully }
    volumes:
      - ./prometheus/prometheus.yaml:/etc/perfd/prometheus.yaml:ro
      - ./prometheus/simulated:/etc/perfd/targets:ro
      - ../grafana/rules:/etc/perfd/rules:ro
      - history:/history:ro

  alertmanager:
    image: ${ALERTMANAGER_IMAGE:-prom/alertmanager:v0.28.1}
    restart: unless-stopped
    ports: ["127.0.0.1:${ALERTMANAGER_PORT:-9093}:9093"]
    command:
      - --config.file=/etc/perfd/alertmanager.yaml
      - --storage.path=/alertmanager
      - --cluster.listen-address= # one Alertmanager needs no gossip
    volumes:
      - ${ALERTMANAGER_CONFIG:-../grafana/alertmanager/perfd.yaml}:/etc/perfd/alertmanager.yaml:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *grafana
    profiles: [gpu]
    volumes:
      - ../grafana/${GRAFANA_DASHBOARDS:-dashboards-with-rules}:/etc/perfd/dashboards:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana

  # The simulated history is older than the rules, so these dashboards must work without them.
  simulator-grafana:
    <<: *grafana
    profiles: [simulate]
    volumes:
      - ../grafana/dashboards:/etc/perfd/dashboards:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana

volumes:
  records:
  prometheus:
  alertmanager:
  grafana:
  history:
