{{/* What all of the chart's pods have. Each is a client: a shard's pod is where to run the CLI. */}}

{{- define "embedshard.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "embedshard.containerSettings" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes a list: the root, a container's resources, and its number of GPUs. */}}
{{- define "embedshard.resources" -}}
{{- $gpu := (first .).Values.gpu -}}
{{- $limits := ternary (dict "limits" (dict $gpu.resource (last .))) dict $gpu.enabled -}}
{{- merge $limits (index . 1) | toYaml -}}
{{- end -}}

{{- define "embedshard.clientEnvironment" -}}
- name: EMBEDSHARD_ADDRESSES
  value: {{ include "embedshard.addresses" . | quote }}
{{- if .Values.tls.enabled }}
- {name: EMBEDSHARD_TLS_CA_FILE, value: /run/embedshard/client/ca.crt}
{{- end }}
{{- if .Values.tls.mutual }}
- {name: EMBEDSHARD_TLS_CERT_FILE, value: /run/embedshard/client/tls.crt}
- {name: EMBEDSHARD_TLS_KEY_FILE, value: /run/embedshard/client/tls.key}
{{- end }}
{{- if .Values.tokens.enabled }}
- {name: EMBEDSHARD_TOKEN_FILE, value: /run/embedshard/client/token}
{{- end }}
{{- end -}}

{{- define "embedshard.clientMount" -}}
- {name: client, mountPath: /run/embedshard/client, readOnly: true}
{{- end -}}

{{- define "embedshard.clientVolume" -}}
- name: client
  projected:
    defaultMode: 0440
    sources:
      {{- if .Values.tls.enabled }}
      - secret:
          name: {{ include "embedshard.tlsSecret" . | quote }}
          items: [{key: ca.crt, path: ca.crt}]
      {{- else }} []
      {{- end }}
      {{- if .Values.tls.mutual }}
      - secret:
          name: {{ include "embedshard.clientTlsSecret" . | quote }}
          items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
      {{- end }}
      {{- if .Values.tokens.enabled }}
      - secret:
          name: {{ include "embedshard.tokenSecret" . | quote }}
          items: [{key: token, path: token}]
      {{- end }}
{{- end -}}
