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

# Require a second token, or the one above, for /metrics and the API. The PodMonitor sends it.
readToken:
  enabled: false
  # These two work as they do for `token`. The Secret must not be the same one.
  existingSecret: ""
  value: ""

tls:
  # A Secret of yours, with tls.crt and tls.key. With it, the daemon serves only HTTPS.
  existingSecret: ""
  # A DNS name in that certificate. The PodMonitor checks this name, against the Secret's ca.crt.
  serverName: ""

# Restart the container if NVML was up and has then been down for five minutes.
restartOnNvmlLoss: false

# More flags of `perfd serve`, such as ["--stall-after=60"].
args: []
# Peaks to add or correct, in dense TFLOP/s, such as {"Future X1": {bf16: 1200}}.
peaks: {}

# Often `nvidia`. Needed unless NVIDIA's runtime is the nodes' default.
runtimeClassName: ""
# Default: every Linux node. That blocks the GPU Operator's driver upgrades, so use
# values-gpu-operator.yaml there. GKE and Bottlerocket also have a file beside this one.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
affinity: {}
priorityClassName: ""
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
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
  # With TLS, this replaces the tlsConfig that the chart makes from `tls`.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}

# The same rules in a ConfigMap, to mount into a Prometheus that has no operator.
rulesConfigMap:
  enabled: false
  labels: {}

# Where the alerts' links point, such as https://grafana.example.org. Default: http://localhost:3000.
grafanaUrl: ""

# A ConfigMap for each dashboard, which Grafana's sidecar finds by its label.
dashboards:
  enabled: false
  # Whether to install the dashboards that need the recording rules. Default: true if
  # prometheusRule or rulesConfigMap is enabled.
  useRules: null
  # Default: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
