# For GKE Standard with Google's driver installer. GKE gives GPUs only to a pod that requests them.
# So perfd mounts the driver's library and runs privileged, as Google's own DCGM exporter does.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - { key: cloud.google.com/gke-accelerator, operator: Exists }

# perfd still runs as a user that is not root.
securityContext:
  privileged: true
  allowPrivilegeEscalation: true # Kubernetes refuses `privileged` without this
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

env:
  - { name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64 }
volumes:
  - name: nvidia-driver
    hostPath: { path: /home/kubernetes/bin/nvidia, type: Directory }
  # A container sees only the devices that exist when it starts. On a new node, this volume makes
  # the pod wait until the driver is installed.
  - name: nvidia-control
    hostPath: { path: /dev/nvidiactl, type: CharDevice }
volumeMounts:
  - { name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true }
  - { name: nvidia-control, mountPath: /dev/nvidiactl }
