{{- if .Values.token.existingSecret }}
{{- if or .Values.token.value .Values.token.namespaces }}
{{- fail "token.existingSecret cannot be used together with token.value or token.namespaces" }}
{{- end }}
{{- else }}
{{- $kept := dig "data" "token" "" (lookup "v1" "Secret" .Release.Namespace (include "perfd.secretName" .)) }}
{{- $token := .Values.token.value | b64enc | default $kept | default (randAlphaNum 32 | b64enc) }}
{{- range prepend .Values.token.namespaces .Release.Namespace | uniq }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "perfd.metadata" (dict "root" $ "suffix" "-token" "namespace" .) | nindent 2 }}
data:
  token: {{ $token | quote }}
{{- end }}
{{- end }}
