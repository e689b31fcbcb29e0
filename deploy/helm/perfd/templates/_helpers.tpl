{{- define "perfd.name" -}}
{{- if contains "perfd" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-perfd{{ end }}
{{- end }}

{{- define "perfd.secretName" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "perfd.name" .)) }}
{{- end }}

{{/*
After `helm upgrade --reuse-values`, the keys that are newer than the installed chart are absent.
So the templates read them as (.Values.tls).existingSecret, which allows that.
*/}}

{{/* Empty if reads need no token. */}}
{{- define "perfd.readSecretName" -}}
{{- if (.Values.readToken).enabled }}
{{- .Values.readToken.existingSecret | default (printf "%s-read-token" (include "perfd.name" .)) }}
{{- end }}
{{- end }}

{{/* These two repeat the defaults in values.yaml, for when the key is absent. */}}
{{- define "perfd.podSecurityContext" -}}
{{- $default := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- hasKey .Values "podSecurityContext" | ternary .Values.podSecurityContext $default | toYaml }}
{{- end }}

{{- define "perfd.securityContext" -}}
{{- $default := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- hasKey .Values "securityContext" | ternary .Values.securityContext $default | toYaml }}
{{- end }}

{{/* The text of one of the chart's files. Takes `root` (the context) and `path`. */}}
{{- define "perfd.file" -}}
{{- $text := .root.Files.Get .path | trim }}
{{- if not $text }}
{{- fail (printf "the chart's file %s is missing or empty: copy the whole chart again, or run `make chart-files` in a clone of perfd" .path) }}
{{- end }}
{{- $text }}
{{- end }}

{{- define "perfd.rules" -}}
{{- $default := "http://localhost:3000" }}
{{- $url := regexReplaceAll "/+$" (.Values.grafanaUrl | default $default) "" }}
{{- include "perfd.file" (dict "root" . "path" "grafana/rules/perfd.yaml") | replace $default $url }}
{{- end }}

{{- define "perfd.dashboardFolder" -}}
{{- $useRules := .Values.dashboards.useRules }}
{{- if not (kindIs "bool" $useRules) }}
{{- $useRules = or .Values.prometheusRule.enabled .Values.rulesConfigMap.enabled }}
{{- end -}}
grafana/dashboards{{ if $useRules }}-with-rules{{ end }}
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
