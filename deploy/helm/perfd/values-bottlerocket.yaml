# For Bottlerocket's NVIDIA variants. Their runtime ignores the image's NVIDIA_VISIBLE_DEVICES=all
# unless the container has SYS_ADMIN. The runtime checks only the bounding set of capabilities, so
# perfd still runs as a user that is not root.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL], add: [SYS_ADMIN] }

# The pods run on every Linux node. To keep them off CPU nodes, select a label of your GPU nodes:
# nodeSelector:
#   karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
