{{- $tlsSecret := (.Values.tls).existingSecret }}
{{- if and (.Values.tls).serverName (not $tlsSecret) }}{{ fail "tls.serverName needs tls.existingSecret" }}{{ end }}
{{- $scheme := empty $tlsSecret | ternary "" ", scheme: HTTPS" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "perfd.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "perfd.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10% # restarting the daemon does not interrupt training
  template:
    metadata:
      labels:
        {{- include "perfd.selector" . | nindent 8 }}
      annotations:
        # The daemon reads the tokens and peaks at start, so a change to them must restart it.
        checksum/settings: {{ print .Values.token.value (include "perfd.peaks" .) ((.Values.readToken).value | default "") | sha256sum }}
        {{- with .Values.podAnnotations }}{{ include "perfd.strings" . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostNetwork: {{ .Values.hostNetwork }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "imagePullSecrets" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      nodeSelector:
        {{- include "perfd.strings" .Values.nodeSelector | nindent 8 }}
      securityContext:
        {{- include "perfd.podSecurityContext" . | nindent 8 }}
      containers:
        - name: perfd
          {{- $repository := required "set image.repository to the repository that you pushed perfd's image to" .Values.image.repository }}
          image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--listen=%s:%v" .Values.listenHost .Values.port | quote }}
            {{- if .Values.peaks }}
            - --peaks=/etc/perfd/peaks.toml
            {{- end }}
            {{- if $tlsSecret }}
            - --tls-cert=/etc/perfd-tls/tls.crt
            - --tls-key=/etc/perfd-tls/tls.key
            {{- end }}
            {{- with .Values.args }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: PERFD_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ include "perfd.secretName" . | quote }}, key: token }
            {{- with include "perfd.readSecretName" . }}
            - name: PERFD_READ_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: token }
            {{- end }}
            {{- with dig "limits" "memory" "" (.Values.resources | default dict) }}
            - { name: PERFD_MAX_MEMORY, value: {{ quote . }} }
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: http, containerPort: {{ .Values.port }}, hostPort: {{ .Values.port }} }
          readinessProbe:
            httpGet: { path: /healthz, port: http{{ $scheme }} }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: {{ if .Values.restartOnNvmlLoss }}/livez{{ else }}/healthz{{ end }}, port: http{{ $scheme }} }
            initialDelaySeconds: 15
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "perfd.securityContext" . | nindent 12 }}
          {{- if or .Values.peaks $tlsSecret .Values.volumeMounts }}
          volumeMounts:
            {{- if .Values.peaks }}
            - { name: peaks, mountPath: /etc/perfd, readOnly: true }
            {{- end }}
            {{- if $tlsSecret }}
            # Without a subPath, so that a renewed certificate reaches the running daemon.
            - { name: perfd-tls, mountPath: /etc/perfd-tls, readOnly: true }
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
      {{- if or .Values.peaks $tlsSecret .Values.volumes }}
      volumes:
        {{- if .Values.peaks }}
        - { name: peaks, configMap: { name: {{ include "perfd.name" . }}-peaks } }
        {{- end }}
        {{- with $tlsSecret }}
        - { name: perfd-tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
