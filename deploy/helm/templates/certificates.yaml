{{- /* Made once: an upgrade keeps what the cluster has. The authority's key is not stored. */}}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $name := include "embedshard.name" . }}
{{- $serverName := printf "%s-tls" $name }}
{{- $clientName := printf "%s-client-tls" $name }}
{{- $server := (lookup "v1" "Secret" .Release.Namespace $serverName).data }}
{{- $client := (lookup "v1" "Secret" .Release.Namespace $clientName).data }}
{{- if not (and $server $client) }}
{{- $days := 3650 }}
{{- $ca := genCA (printf "%s authority" $name) $days }}
{{- $hosts := list (printf "*.%s" (include "embedshard.domain" .)) (printf "*.%s.%s.svc" $name .Release.Namespace) }}
{{- $pair := genSignedCert $name nil $hosts $days $ca }}
{{- $server = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- $pair = genSignedCert (printf "%s client" $name) nil nil $days $ca }}
{{- $client = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- range $secret, $data := dict $serverName $server $clientName $client }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- include "embedshard.labels" (list $ "credentials") | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
