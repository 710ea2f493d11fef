{{- if .Values.disruptionBudget.enabled }}
{{- $most := .Values.disruptionBudget.maxUnavailable }}
{{- range (include "embedshard.sets" . | fromYaml).sets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "embedshard.labels" (list $ "shard") | nindent 4 }}
spec:
  maxUnavailable: {{ if include "embedshard.replicated" $ }}{{ min $most 1 }}{{ else }}{{ $most }}{{ end }}
  # Shards that wait for a restore, and copies that are being filled, must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
{{- end }}
{{- end }}
