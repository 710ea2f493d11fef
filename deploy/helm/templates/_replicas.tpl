{{/*
With one copy, one StatefulSet holds all shards. With more, each shard has a StatefulSet and a
disruption budget of its own, and a pod's ordinal is its replica index. A StatefulSet restarts one
pod at a time and knows nothing of other sets, so a shard's copies must be in the same one.

`helm upgrade --reuse-values` may bring values that have neither `replicas` nor `replication`.
*/}}

{{/* Empty with one copy. */}}
{{- define "embedshard.replicated" -}}
{{- if gt (int .Values.replicas) 1 }}true{{ end -}}
{{- end -}}

{{/* Gives `sets`: each StatefulSet's name, its number of pods, and the selector of those pods. */}}
{{- define "embedshard.sets" -}}
{{- $name := include "embedshard.name" . -}}
{{- $selector := include "embedshard.selector" (list . "shard") -}}
{{- $servers := .Values.servers | default .Values.shards -}}
sets:
{{- if include "embedshard.replicated" . }}
{{- range until (int $servers) }}
  - name: {{ $name }}-{{ . }}
    shard: "{{ . }}"
    pods: {{ $.Values.replicas }}
    selector:
      {{- $selector | nindent 6 }}
      embedshard/shard: "{{ . }}"
{{- end }}
{{- else }}
  - name: {{ $name }}
    pods: {{ $servers }}
    selector: {{- $selector | nindent 6 }}
{{- end }}
{{- end -}}

{{- define "embedshard.updateStrategy" -}}
{{- if include "embedshard.replicated" . -}}
{{ (.Values.replication).updateStrategy | default "RollingUpdate" }}
{{- else -}}
{{ .Values.server.updateStrategy }}
{{- end -}}
{{- end -}}

{{/* Empty unless copies must prove to each other that they are not trainers. */}}
{{- define "embedshard.hasPeerToken" -}}
{{- if and (include "embedshard.replicated" .) (or .Values.tokens.enabled .Values.tls.mutual) }}true{{ end -}}
{{- end -}}

{{/* Gives the values under replication.etcd, or nothing if etcd is not the arbiter. */}}
{{- define "embedshard.etcd" -}}
{{- $etcd := (.Values.replication).etcd -}}
{{- if and (include "embedshard.replicated" .) ($etcd).endpoints }}{{ toYaml $etcd }}{{ end -}}
{{- end -}}

{{/* The server's flags for being a copy. */}}
{{- define "embedshard.replicaArgs" -}}
- --replica_index=$(REPLICA_INDEX)
- --replica_count={{ .Values.replicas }}
- {{ printf "--peers=%s" (include "embedshard.addresses" .) | quote }}
{{- with (.Values.replication).failoverTimeout }}
- --failover_timeout={{ . }}
{{- end }}
{{- if include "embedshard.hasPeerToken" . }}
- --peer_token_file=/run/embedshard/tokens/peer-token
{{- end }}
{{- with include "embedshard.etcd" . | fromYaml }}
- {{ printf "--arbiter=etcd://%s/%s" (join "," .endpoints) (.keyPrefix | default (include "embedshard.job" $)) | quote }}
{{- if .tlsSecret }}
- --arbiter_tls_ca_file=/run/embedshard/etcd/ca.crt
{{- end }}
{{- if .mutual }}
- --arbiter_tls_cert_file=/run/embedshard/etcd/tls.crt
- --arbiter_tls_key_file=/run/embedshard/etcd/tls.key
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a list: the root, and a set's selector. Adds to server.affinity the rule that keeps copies apart. */}}
{{- define "embedshard.affinity" -}}
{{- $values := (first .).Values -}}
{{- $affinity := deepCopy ($values.server.affinity | default dict) -}}
{{- if include "embedshard.replicated" (first .) -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $key := ($values.replication).topologyKey | default "kubernetes.io/hostname" -}}
{{- $rule := dict "topologyKey" $key "labelSelector" (dict "matchLabels" (last .)) -}}
{{- $anti := $affinity.podAntiAffinity | default dict -}}
{{- $_ := set $anti $required (append (get $anti $required | default list) $rule) -}}
{{- $_ := set $affinity "podAntiAffinity" $anti -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end -}}
