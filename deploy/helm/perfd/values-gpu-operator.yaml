# For NVIDIA's GPU Operator. If it has cdi.nriPluginEnabled, use values-gpu-operator-nri.yaml.
runtimeClassName: nvidia

# perfd holds the driver open, and the operator does not evict DaemonSets. Before a driver upgrade,
# the operator changes this label on the node, which stops perfd there. CPU nodes lack the label.
# Before operator 26.7, replace the label with nvidia.com/gpu.deploy.dcgm-exporter.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
