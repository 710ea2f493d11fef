{{- /* Refuses values that are each valid but do not work together. Renders nothing. */}}
{{- $tls := .Values.tls }}
{{- if and (not $tls.enabled) (or .Values.tokens.enabled $tls.mutual) }}
{{- fail "tokens.enabled and tls.mutual need tls.enabled" }}
{{- end }}
{{- if not (or .Values.tokens.enabled $tls.mutual .Values.insecure) }}
{{- fail "anyone who reaches the shards could read and change the tables: set tls.enabled with tokens.enabled or tls.mutual, or else insecure=true" }}
{{- end }}
{{- if and $tls.mutual (ne (empty $tls.existingSecret) (empty $tls.existingClientSecret)) }}
{{- fail "with tls.mutual, set both tls.existingSecret and tls.existingClientSecret, or neither" }}
{{- end }}
{{- if and .Values.monitoring.prometheusRule (not .Values.monitoring.serviceMonitor) }}
{{- fail "monitoring.prometheusRule needs monitoring.serviceMonitor, which sets the job label that the rules select" }}
{{- end }}
{{- $etcd := include "embedshard.etcd" . | fromYaml }}
{{- if and $etcd.mutual (not $etcd.tlsSecret) }}
{{- fail "replication.etcd.mutual needs replication.etcd.tlsSecret" }}
{{- end }}
{{- if include "embedshard.replicated" . }}
{{- $volume := .Values.checkpoints.volume }}
{{- if and (not $volume.existingClaim) (ne $volume.accessMode "ReadWriteMany") }}
{{- fail "a shard's copies are on different nodes, so replicas needs checkpoints.volume.accessMode=ReadWriteMany" }}
{{- end }}
{{- /* A StatefulSet that starts its pods in parallel stops the last one first, even if another is down. */}}
{{- if and .Release.IsUpgrade (eq (include "embedshard.updateStrategy" .) "RollingUpdate") }}
{{- range (include "embedshard.sets" . | fromYaml).sets }}
{{- $live := lookup "apps/v1" "StatefulSet" $.Release.Namespace .name }}
{{- $ready := int ($live.status).readyReplicas }}
{{- $copies := int ($live.spec).replicas }}
{{- if and (gt $ready 0) (lt $ready $copies) }}
{{- fail (printf "shard %s has %d of %d copies ready, and a rolling update would stop another: wait for the rest, or set replication.updateStrategy=OnDelete" .shard $ready $copies) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
