# The chart runs one perfd daemon on each node, as a DaemonSet. Only image.repository is required.
# The files values-*.yaml beside this one have the settings for the GPU Operator, GKE and
# Bottlerocket. They follow each platform's documentation and source.
# This folder holds its own rules and dashboards, so you can copy it anywhere.
#
# `helm upgrade --reuse-values` hides the defaults of values that your installed chart did not have.
# If you then set a security context, give all of its fields. Or use --reset-then-reuse-values.

image:
  # Required. Build the image from perfd's Dockerfile, push it, and name its repository here.
  repository: ""
  # Default: the chart's appVersion. Put quotes around a tag that looks like a number.
  tag: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
# Secrets for a private registry, such as [{name: my-registry}].
imagePullSecrets: []

# Trainers reach the daemon on this port of their node. It is a hostPort, so the chart's namespace
# must have the Pod Security level `privileged`.
port: 9473
# Run the pod in the node's network. Set this if your network plugin (CNI) has no hostPort support.
hostNetwork: false
# The address that the daemon listens on. Use "[::]" to listen on both IPv4 and IPv6.
listenHost: 0.0.0.0

# Trainers need this token to send reports. They get it from a Secret, as PERFD_TOKEN.
token:
  # The name of your own Secret, which must have the key `token`. Default: the chart makes a Secret.
  # You cannot use this together with `value` or `namespaces`.
  existingSecret: ""
  # The token itself. Default: the chart makes a random token, and upgrades keep it.
  # `helm template` and Argo CD would make a new token each time. With those, set this value or
  # existingSecret.
  value: ""
  # The trainers' namespaces. A pod can read only the Secrets of its own namespace, so the chart
  # copies its Secret to each of these. The namespaces must exist.
  namespaces: []

# A second token, which allows only reading. Trainers do not need it.
readToken:
  # Require a token for /metrics and the API. The daemon accepts the read token or the trainers'
  # token. The chart's PodMonitor sends the read token.
  enabled: false
  # The name of your own Secret, which must have the key `token`. It must not be the trainers'
  # Secret. Default: the chart makes a Secret. You cannot use this together with `value`.
  existingSecret: ""
  # The read token itself. Default: the chart makes a random token, and upgrades keep it.
  # With `helm template` or Argo CD, set this value or existingSecret.
  value: ""

# With TLS, trainers need https:// in PERFD_URL, and must trust the certificate. They connect to their
# own node, and all nodes share one certificate. So it must list every node's IP address. If your
# nodes' names resolve, a wildcard name also works: put spec.nodeName in PERFD_URL.
# When you renew the certificate in the Secret, the daemons use it without a restart.
tls:
  # The name of your own Secret, with the keys tls.crt and tls.key. If you set this, the daemon
  # serves only HTTPS.
  existingSecret: ""
  # A DNS name in that certificate. Prometheus connects to each pod's IP address, so it checks this
  # name instead. It trusts the Secret's ca.crt.
  # With TLS, the PodMonitor needs either this value or podMonitor.tlsConfig.
  serverName: ""

# Restart the container if NVML was up and has then been down for five minutes. A container can
# lose access to its GPUs until it restarts. The liveness probe then uses /livez, not /healthz.
restartOnNvmlLoss: false

# More flags for `perfd serve`, such as ["--stall-after=60"].
args: []
# Device peaks to add or correct, by device name and precision, in dense TFLOP/s.
# Example: {"Future X1": {bf16: 1200}}.
peaks: {}

# The RuntimeClass of NVIDIA's container runtime, often `nvidia`. The daemon requests no GPU, so it
# needs that runtime to see the GPUs. Leave this empty if that runtime is the nodes' default.
runtimeClassName: ""
# The nodes that run the daemon. Default: every Linux node. With NVIDIA's GPU Operator, this default
# blocks driver upgrades, so use values-gpu-operator.yaml there.
nodeSelector:
  kubernetes.io/os: linux
# The default lets the daemon run on nodes that have the usual GPU taint.
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
# The chart copies these three to the daemon's pod.
affinity: {}
priorityClassName: ""
podAnnotations: {}
# The pod's security context. By default, the daemon does not run as root.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
# The container's security context. By default, it has no capabilities and a read-only file system.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
# Do not request nvidia.com/gpu here, because that would take a GPU away from training.
# The daemon gets the memory limit as --max-memory. It refuses new ranks before it reaches the limit.
resources:
  requests: { cpu: 20m, memory: 96Mi }
  limits: { memory: 256Mi }
# More environment variables, volumes and mounts for the daemon, in Kubernetes's own format.
# values-gke.yaml uses them to mount the NVIDIA driver's library from the node.
env: []
volumes: []
volumeMounts: []

# A PodMonitor, which makes Prometheus scrape the daemons. It needs the Prometheus Operator.
# It sets the label `instance` to the node's name.
podMonitor:
  enabled: false
  # The time between scrapes.
  interval: 15s
  # The labels by which your Prometheus selects PodMonitors. kube-prometheus-stack needs
  # {release: NAME}, with the name of its own Helm release.
  labels: {}
  # With TLS, this replaces the tlsConfig that the chart makes from `tls`.
  tlsConfig: {}
# A PrometheusRule with perfd's recording rules and alerts. It needs the Prometheus Operator.
# The chart does not configure Alertmanager. For that, see grafana/alertmanager/perfd.yaml in perfd's
# repository.
prometheusRule:
  enabled: false
  # The labels by which your Prometheus selects rules. See podMonitor.labels.
  labels: {}

# A ConfigMap with the same rules, under the key perfd.yaml. Mount it into a Prometheus that runs
# without the operator.
rulesConfigMap:
  enabled: false
  # More labels for the ConfigMap.
  labels: {}

# The address of your Grafana, such as https://grafana.example.org. The links in the alerts point
# there. Default: http://localhost:3000.
grafanaUrl: ""

# A ConfigMap for each Grafana dashboard. Grafana's dashboard sidecar loads them.
dashboards:
  enabled: false
  # true installs the faster dashboards, which stay empty unless Prometheus has loaded perfd's rules.
  # false installs the dashboards that need no rules.
  # Default: true if prometheusRule or rulesConfigMap is enabled.
  useRules: null
  # The namespace of the ConfigMaps. Default: the release's namespace.
  namespace: ""
  # The labels by which Grafana's sidecar finds the ConfigMaps.
  labels:
    grafana_dashboard: "1"
  # Annotations for the ConfigMaps, such as the one that names a folder for Grafana's sidecar.
  annotations: {}
