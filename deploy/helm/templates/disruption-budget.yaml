{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- include "embedshard.labels" (list . "shard") | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # Shards that wait for a restore must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "embedshard.selector" (list . "shard") | nindent 6 }}
{{- end }}
