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
    {{- include "perfd.rules" . | nindent 4 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- $folder := include "perfd.dashboardFolder" . }}
{{- /* Both sets of dashboards have the same file names. Listing both finds a file that one set lacks. */}}
{{- $names := list }}
{{- range $path, $_ := .Files.Glob "grafana/dashboards*/*.json" }}{{ $names = append $names (base $path) }}{{ end }}
{{- range $name := $names | uniq | default (list "*.json") }}
{{- $suffix := $name | trimPrefix "perfd" | trimSuffix ".json" | printf "-dashboard%s" }}
{{- $settings := $.Values.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "perfd.metadata" (dict "root" $ "suffix" $suffix "namespace" $settings.namespace "labels" $settings.labels) | nindent 2 }}
  annotations:
    {{- include "perfd.strings" $settings.annotations | nindent 4 }}
data:
  {{ $name }}: |
    {{- include "perfd.file" (dict "root" $ "path" (printf "%s/%s" $folder $name)) | nindent 4 }}
{{- end }}
{{- end }}
