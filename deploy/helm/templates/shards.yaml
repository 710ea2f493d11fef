{{- $server := .Values.server }}
{{- $replicated := include "embedshard.replicated" . }}
{{- $hasTokens := or .Values.tokens.enabled (include "embedshard.hasPeerToken" .) }}
{{- $etcd := include "embedshard.etcd" . | fromYaml }}
{{- range $set := (include "embedshard.sets" . | fromYaml).sets }}
{{- with $ }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $set.name }}
  labels: {{- include "embedshard.labels" (list . "shard") | nindent 4 }}
spec:
  replicas: {{ $set.pods }}
  serviceName: {{ include "embedshard.name" . }}
  # A shard that needs a restore is not ready, and the restore needs all the others. Nor is a
  # copy ready while it waits for the one that has the state.
  podManagementPolicy: Parallel
  updateStrategy: {type: {{ include "embedshard.updateStrategy" . }}}
  selector:
    matchLabels: {{- toYaml $set.selector | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "embedshard.labels" (list . "shard") | fromYaml | merge (dict) $set.selector }}
      {{- include "embedshard.podMetadata" (list . $labels $server) | nindent 6 }}
    spec:
      {{- $affinity := include "embedshard.affinity" (list . $set.selector) | fromYaml }}
      {{- include "embedshard.podSettings" (list . (set (deepCopy $server) "affinity" $affinity)) | nindent 6 }}
      terminationGracePeriodSeconds: {{ int64 $server.terminationGracePeriodSeconds }}
      {{- include "embedshard.makeFolder" (list . (include "embedshard.image" .) "shards") | nindent 6 }}
      containers:
        - name: shard
          image: {{ include "embedshard.image" . | quote }}
          {{- include "embedshard.containerSettings" . | nindent 10 }}
          command: [embedshard-server]
          args:
            - --listen=0.0.0.0:7470
            - --health_listen=0.0.0.0:8470
            - --metrics_listen=0.0.0.0:9470
            - --shard_index={{ $set.shard | default "$(SHARD_INDEX)" }}
            - --shard_count={{ .Values.shards }}
            - --may_join
            - --device={{ ternary "cuda:0" "cpu" .Values.gpu.enabled }}
            - --cpu_threads={{ $server.cpuThreads }}
            - --checkpoint_dir=/var/lib/embedshard
            - --log_format={{ $server.logFormat }}
            {{- if .Values.tls.enabled }}
            - --tls_cert_file=/run/embedshard/tls/tls.crt
            - --tls_key_file=/run/embedshard/tls/tls.key
            - --peer_tls_ca_file=/run/embedshard/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls_client_ca_file=/run/embedshard/tls/ca.crt
            {{- end }}
            {{- if .Values.tokens.enabled }}
            - --token_file=/run/embedshard/tokens/token
            - --read_only_token_file=/run/embedshard/tokens/read-only-token
            {{- end }}
            {{- if $replicated }}
            {{- include "embedshard.replicaArgs" . | nindent 12 }}
            {{- end }}
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
            {{- range $flag, $value := $server.limits }}
            {{- /* Helm reads numbers as floats, and would print 1073741824 as 1.073741824e+09. */}}
            - --{{ $flag }}={{ ternary $value (int64 $value) (kindIs "string" $value) }}
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: {{ if $replicated }}REPLICA_INDEX{{ else }}SHARD_INDEX{{ end }}
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            {{- include "embedshard.clientEnvironment" . | nindent 12 }}
            {{- include "embedshard.extraEnvironment" $server | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: health, containerPort: 8470}
            - {name: metrics, containerPort: 9470}
          # The unnamed service is up from the process's start, so a load or a restore of any
          # length only keeps the pod unready.
          startupProbe:
            grpc: {port: 8470}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 8470}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 8470, service: embedshard.v1.Shard}
            periodSeconds: 5
            timeoutSeconds: 5
            {{- if $replicated }}
            # While a backup that has been dropped counts as ready, its primary can be evicted.
            failureThreshold: 1
            {{- end }}
          resources: {{- include "embedshard.resources" (list . $server.resources 1) | nindent 12 }}
          volumeMounts:
            - {name: checkpoints, mountPath: /var/lib/embedshard, subPath: shards}
            {{- include "embedshard.clientMount" . | nindent 12 }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /run/embedshard/tls, readOnly: true}
            {{- end }}
            {{- if $hasTokens }}
            - {name: tokens, mountPath: /run/embedshard/tokens, readOnly: true}
            {{- end }}
            {{- if $etcd.tlsSecret }}
            - {name: etcd, mountPath: /run/embedshard/etcd, readOnly: true}
            {{- end }}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ include "embedshard.claim" . | quote }}}
        {{- include "embedshard.clientVolume" . | nindent 8 }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret: {secretName: {{ include "embedshard.tlsSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
        {{- if $hasTokens }}
        - name: tokens
          secret: {secretName: {{ include "embedshard.tokenSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
        {{- with $etcd.tlsSecret }}
        - name: etcd
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
{{- end }}
{{- end }}
