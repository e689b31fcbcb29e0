# For NVIDIA's GPU Operator with cdi.nriPluginEnabled. That mode deletes the `nvidia` RuntimeClass.
runtimeClassName: ""

# The operator's NRI plugin gives the GPUs to the container that this annotation names. It does so
# only in the operator's namespace, and in those that NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists.
# Set that variable in the operator's toolkit.env. In any other namespace, the pod starts without GPUs.
podAnnotations:
  nvidia.cdi.k8s.io/container.perfd: management.nvidia.com/gpu=all

# The label lets the operator stop perfd for a driver upgrade, as in values-gpu-operator.yaml.
# Before operator 26.7, replace it with nvidia.com/gpu.deploy.dcgm-exporter.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
