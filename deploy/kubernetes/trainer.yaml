# A trainer that reports to the Helm chart's daemon on its node.
apiVersion: v1
kind: Pod
metadata:
  name: llama-8b
spec:
  restartPolicy: Never
  containers:
    - name: trainer
      image: YOUR_TRAINING_IMAGE # with `pip install --no-deps` of perfd
      # train.py calls attach(), a callback or report(). For a script that does not, install perfd
      # with its dependencies, and begin the command with `perfd, run, --`.
      command: [torchrun, --standalone, --nproc-per-node=8, train.py]
      resources:
        limits: { nvidia.com/gpu: 8 }
      env:
        - name: HOST_IP
          valueFrom: { fieldRef: { fieldPath: status.hostIP } }
        - name: PERFD_URL
          value: http://$(HOST_IP):9473 # on IPv6: http://[$(HOST_IP)]:9473
        - name: PERFD_TOKEN
          # The Secret is optional. If it is missing, the training still runs, without metrics.
          valueFrom: { secretKeyRef: { name: perfd-token, key: token, optional: true } }
        - name: PERFD_RUN # the same on every pod of a job, and across its restarts
          value: llama-8b
