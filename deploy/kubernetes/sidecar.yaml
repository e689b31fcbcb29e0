# perfd inside the trainer's pod. Use this if you are not allowed to run a DaemonSet.
# The two containers share loopback, so there is no URL or token to set.
# But under Istio, every inbound connection comes from loopback, so give both containers a PERFD_TOKEN.
# Under NVIDIA's runtime, this daemon sees all of its node's GPUs. The dashboards count each GPU once.
# This needs Kubernetes 1.29 or later.
apiVersion: v1
kind: Pod
metadata:
  name: llama-8b
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9473"
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 60
  initContainers:
    - name: perfd
      image: YOUR_REGISTRY/perfd:0.2.0
      restartPolicy: Always # this makes it a sidecar, which ends with the trainer
      ports:
        - { name: perfd, containerPort: 9473 }
      env:
        - { name: PERFD_MAX_MEMORY, value: 256Mi } # keep it equal to the limit below
      lifecycle:
        # Wait until Prometheus has scraped how the run ended. A run that disappears raises an alert.
        preStop: { exec: { command: [sleep, "45"] } }
      resources:
        requests: { cpu: 20m, memory: 96Mi }
        limits: { memory: 256Mi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
  containers:
    - name: trainer
      image: YOUR_TRAINING_IMAGE # with `pip install --no-deps` of perfd
      # train.py calls attach(), a callback or report(). For a script that does not, install perfd
      # with its dependencies, and begin the command with `perfd, run, --`.
      command: [torchrun, --standalone, --nproc-per-node=8, train.py]
      resources:
        limits: { nvidia.com/gpu: 8 }
      env:
        - name: PERFD_RUN
          value: llama-8b
