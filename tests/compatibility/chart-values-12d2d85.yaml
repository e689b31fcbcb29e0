image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion. Quote one that looks like a number.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Trainers reach the daemon on this port of their node.
port: 9473
# Use the node's network in place of a hostPort, for a CNI that has none.
hostNetwork: false
# "[::]" also listens on IPv6.
listenHost: 0.0.0.0

token:
  # A Secret of yours, with the key `token`. Default: the chart makes one.
  existingSecret: ""
  # Default: random at install, and kept over upgrades. `helm template` and Argo CD cannot see the
  # one to keep, so give them this or existingSecret.
  value: ""
  # The trainers' namespaces, each of which gets a copy of the chart's Secret.
  namespaces: []

# More flags of `perfd serve`, such as ["--stall-after=60"].
args: []
# Peaks to add or correct, in dense TFLOP/s, such as {"Future X1": {bf16: 1200}}.
peaks: {}

# Often `nvidia`. Needed unless NVIDIA's runtime is the nodes' default.
runtimeClassName: ""
# Default: every Linux node. With NVIDIA's GPU Operator, add nvidia.com/gpu.present: "true".
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
affinity: {}
priorityClassName: ""
podAnnotations: {}
# Ask for no nvidia.com/gpu here: that would take a GPU away from training.
# The daemon gets the memory limit as --max-memory, and refuses new ranks before it reaches it.
resources:
  requests: { cpu: 20m, memory: 96Mi }
  limits: { memory: 256Mi }
# For clusters that give containers the driver's library through a volume.
env: []
volumes: []
volumeMounts: []

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# The same rules in a ConfigMap, to mount into a Prometheus that has no operator.
rulesConfigMap:
  enabled: false
  labels: {}

# A ConfigMap for each dashboard, which Grafana's sidecar finds by its label.
dashboards:
  enabled: false
  # Default: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
