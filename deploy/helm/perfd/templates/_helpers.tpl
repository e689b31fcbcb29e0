{{- define "perfd.name" -}}
{{- if contains "perfd" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-perfd{{ end }}
{{- end }}

{{- define "perfd.secretName" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "perfd.name" .)) }}
{{- end }}

{{- define "perfd.selector" -}}
app.kubernetes.io/name: perfd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A map whose values must be strings, though `--set key=true` gives a boolean. */}}
{{- define "perfd.strings" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}{{ $_ := set $strings $key (toString $value) }}{{ end }}
{{- toYaml $strings }}
{{- end }}

{{/* Takes `root` (the context), and optionally `suffix`, `namespace` and more `labels`. */}}
{{- define "perfd.metadata" -}}
name: {{ include "perfd.name" .root }}{{ .suffix | default "" }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- include "perfd.selector" .root | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}{{ include "perfd.strings" . | nindent 2 }}{{ end }}
{{- end }}

{{- define "perfd.peaks" -}}
{{- range $device, $peaks := .Values.peaks }}
[{{ toJson $device }}]
{{- range $precision, $tflops := $peaks }}
{{ $precision }} = {{ $tflops }}
{{- end }}
{{- end }}
{{- end }}
