{{- $monitoring := .Values.monitoring }}
{{- $labels := include "embedshard.labels" (list . "monitoring") | fromYaml | merge (dict) $monitoring.labels }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "embedshard.selector" (list . "shard") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.scrapeInterval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "embedshard.job" . | quote }}}
        # A pod's name outlasts its address.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- $job := printf `job="%s` (include "embedshard.job" .) }}
  {{- .Files.Get "monitoring/alerts.yml" | replace `job="embedshard` $job | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "embedshard.name" . }}-dashboard
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  embedshard.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
