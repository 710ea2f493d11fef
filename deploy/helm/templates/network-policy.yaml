{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- include "embedshard.labels" (list . "shard") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "embedshard.selector" (list . "shard") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # The health port needs no rule: a pod's own node can always reach it.
  ingress:
    - ports: [{port: 7470}]
      from:
        - podSelector:
            matchLabels: {{- include "embedshard.clientLabel" . | nindent 14 }}
        {{- with .Values.networkPolicy.clientsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* An empty `from` would let everyone in. */}}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{port: 9470}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  # For the CLI in a shard's pod, and for copies and shards, which call each other as clients do.
  egress:
    - ports: [{port: 7470}]
      to:
        - podSelector:
            matchLabels: {{- include "embedshard.selector" (list . "shard") | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- with include "embedshard.etcd" . | fromYaml }}
    {{- $ports := list }}
    {{- range .endpoints }}
    {{- $ports = append $ports (dict "port" (splitList ":" . | last | int)) }}
    {{- end }}
    - ports: {{ uniq $ports | toJson }}
      {{- with $.Values.networkPolicy.etcdTo }}
      to: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
