{{- /* Made once: an upgrade keeps what the cluster has. */}}
{{- $keys := ternary (list "token" "read-only-token") list .Values.tokens.enabled }}
{{- if include "embedshard.hasPeerToken" . }}
{{- $keys = append $keys "peer-token" }}
{{- end }}
{{- if and $keys (not .Values.tokens.existingSecret) }}
{{- $name := include "embedshard.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "embedshard.labels" (list . "credentials") | nindent 4 }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
