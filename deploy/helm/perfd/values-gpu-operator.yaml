# For NVIDIA's GPU Operator. If it has cdi.nriPluginEnabled, use values-gpu-operator-nri.yaml.
runtimeClassName: nvidia

# perfd holds the driver open, and the operator does not evict DaemonSets. Before a driver upgrade,
# the operator changes this label on the node, which stops perfd there. nvidia.com/gpu.present
# would not do that. The label also keeps perfd off CPU nodes, where this RuntimeClass never starts.
# Operators before 26.7 do not set the label, so no pod would start. For those, copy this file, and
# replace the label with nvidia.com/gpu.deploy.dcgm-exporter.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
