---
# Source: perfd/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: perfd
  namespace: "default"
  labels:
    app.kubernetes.io/name: perfd
    app.kubernetes.io/instance: "perfd"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: perfd
      app.kubernetes.io/instance: "perfd"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10% # a restart costs training nothing
  template:
    metadata:
      labels:
        app.kubernetes.io/name: perfd
        app.kubernetes.io/instance: "perfd"
      annotations:
        # The daemon reads these two at start, so a change must restart it.
        checksum/settings: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostNetwork: false
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: perfd
          image: "example.org/perfd:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "--listen=0.0.0.0:9473"
          env:
            - name: PERFD_TOKEN
              valueFrom:
                secretKeyRef: { name: "perfd-token", key: token }
            - { name: PERFD_MAX_MEMORY, value: "256Mi" }
          ports:
            - { name: http, containerPort: 9473, hostPort: 9473 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 15
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 20m
              memory: 96Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }

