{{/* Short enough for a CronJob's 52 characters, once "-checkpoint" is added. */}}
{{- define "embedshard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-embedshard" .Release.Name) (contains "embedshard" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,40}$" $name) -}}
{{- fail (printf "the release gives the name '%s', want at most 41 letters, digits and dashes, starting with a letter" $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* Each shard's DNS name is its pod's name, a dot, and this. */}}
{{- define "embedshard.domain" -}}
{{ include "embedshard.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{- define "embedshard.addresses" -}}
{{ include "embedshard.name" . }}-{i}{{ if include "embedshard.replicated" . }}-{r}{{ end }}.{{ include "embedshard.domain" . }}:7470
{{- end -}}

{{/* Prometheus's job label, which tells fleets apart. */}}
{{- define "embedshard.job" -}}
{{ .Release.Namespace }}/{{ include "embedshard.name" . }}
{{- end -}}

{{- define "embedshard.image" -}}
{{- $default := printf "%s-%s" .Chart.AppVersion (ternary "gpu" "cpu" .Values.gpu.enabled) -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default $default }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end -}}

{{- define "embedshard.trainerImage" -}}
{{- $version := .Values.image.tag | default .Chart.AppVersion | trimSuffix "-gpu" | trimSuffix "-cpu" -}}
{{ .Values.trainer.image | default (printf "%s:%s-trainer" .Values.image.repository $version) }}
{{- end -}}

{{- define "embedshard.claim" -}}
{{ .Values.checkpoints.volume.existingClaim | default (printf "%s-checkpoints" (include "embedshard.name" .)) }}
{{- end -}}

{{- define "embedshard.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "embedshard.name" .)) }}
{{- end -}}

{{- define "embedshard.clientTlsSecret" -}}
{{ .Values.tls.existingClientSecret | default (printf "%s-client-tls" (include "embedshard.name" .)) }}
{{- end -}}

{{- define "embedshard.tokenSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "embedshard.name" .)) }}
{{- end -}}

{{/* This and the next take a list: the root, and a component. */}}
{{- define "embedshard.selector" -}}
app.kubernetes.io/name: embedshard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "embedshard.labels" -}}
{{ include "embedshard.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* The NetworkPolicy lets in pods that have this. */}}
{{- define "embedshard.clientLabel" -}}
{{ include "embedshard.name" . }}-client: "true"
{{- end -}}
