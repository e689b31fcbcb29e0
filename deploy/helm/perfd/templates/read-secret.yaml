{{- $read := .Values.readToken | default dict }}
{{- $name := include "perfd.readSecretName" . }}
{{- if and (not $name) (or $read.existingSecret $read.value) }}
{{- fail "readToken.existingSecret and readToken.value need readToken.enabled=true" }}
{{- else if and $read.existingSecret $read.value }}
{{- fail "readToken.existingSecret cannot be used together with readToken.value" }}
{{- else if or (eq $name (include "perfd.secretName" .)) (and $read.value (eq (toString $read.value) .Values.token.value)) }}
{{- fail "readToken must differ from token. Otherwise everyone who can read could also write" }}
{{- else if and $name (not $read.existingSecret) }}
{{- $kept := dig "data" "token" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "perfd.metadata" (dict "root" . "suffix" "-read-token") | nindent 2 }}
data:
  token: {{ $read.value | default "" | b64enc | default $kept | default (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
