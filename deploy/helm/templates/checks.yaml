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
