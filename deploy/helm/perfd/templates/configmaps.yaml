{{- if .Values.peaks }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "perfd.metadata" (dict "root" . "suffix" "-peaks") | nindent 2 }}
data:
  peaks.toml: |
    {{- include "perfd.peaks" . | trim | nindent 4 }}
{{- end }}

{{- if .Values.rulesConfigMap.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "perfd.metadata" (dict "root" . "suffix" "-rules" "labels" .Values.rulesConfigMap.labels) | nindent 2 }}
data:
  perfd.yaml: |
    {{- .Files.Get "grafana/rules/perfd.yaml" | trim | nindent 4 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "grafana/dashboards/*.json" }}
{{- $suffix := base $path | trimPrefix "perfd" | trimSuffix ".json" | printf "-dashboard%s" }}
{{- $settings := $.Values.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "perfd.metadata" (dict "root" $ "suffix" $suffix "namespace" $settings.namespace "labels" $settings.labels) | nindent 2 }}
  annotations:
    {{- include "perfd.strings" $settings.annotations | nindent 4 }}
data:
  {{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
