{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "perfd.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "perfd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      {{- with (.Values.tls).existingSecret }}
      scheme: https
      tlsConfig:
        {{- if $.Values.podMonitor.tlsConfig }}
        {{- toYaml $.Values.podMonitor.tlsConfig | nindent 8 }}
        {{- else }}
        ca:
          secret: { name: {{ quote . }}, key: ca.crt }
        serverName: {{ required "Prometheus connects to each pod's IP address, so set tls.serverName to a DNS name in the certificate, or set podMonitor.tlsConfig" $.Values.tls.serverName | quote }}
        {{- end }}
      {{- end }}
      {{- with include "perfd.readSecretName" . }}
      authorization:
        type: Bearer
        credentials: { name: {{ quote . }}, key: token }
      {{- end }}
      # `instance` is the node's name, so a node's series continue when its pod is replaced.
      relabelings:
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
        - { action: labeldrop, regex: pod }
{{- end }}

{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "perfd.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- include "perfd.rules" . | nindent 2 }}
{{- end }}
