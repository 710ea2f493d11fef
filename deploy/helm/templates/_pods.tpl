{{/* What all of the chart's pods have. Each is a client: a shard's pod is where to run the CLI. */}}

{{/* This and the next take a list: the root, and the values of one kind of pod. */}}
{{- define "embedshard.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml (first .).Values.podSecurityContext | nindent 2 }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (last .) "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "serviceAccountName" "tolerations" "topologySpreadConstraints" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The list has the chart's own labels in between, which the user's cannot replace. */}}
{{- define "embedshard.podMetadata" -}}
{{- $client := include "embedshard.clientLabel" (first .) | fromYaml -}}
labels: {{- merge $client (index . 1) ((last .).podLabels | default dict) | toYaml | nindent 2 }}
annotations: {{- (last .).podAnnotations | default dict | toYaml | nindent 2 }}
{{- end -}}

{{/*
Takes a list: the root, an image, and a subPath of the checkpoint volume. If kubelet had to make that
folder it would be root's, and drivers that ignore fsGroup would leave it so.
*/}}
{{- define "embedshard.makeFolder" -}}
initContainers:
  - name: folder
    image: {{ index . 1 | quote }}
    {{- include "embedshard.containerSettings" (first .) | nindent 4 }}
    command: [mkdir, -p, /volume/{{ last . }}]
    resources:
      requests: {cpu: 100m, memory: 64Mi}
      limits: {cpu: 100m, memory: 64Mi}
    volumeMounts:
      - {name: checkpoints, mountPath: /volume}
{{- end -}}

{{- define "embedshard.extraEnvironment" -}}
{{- with .extraEnv }}{{ toYaml . }}{{ end -}}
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
