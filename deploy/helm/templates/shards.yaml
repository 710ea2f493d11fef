{{- $server := .Values.server -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- include "embedshard.labels" (list . "shard") | nindent 4 }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ include "embedshard.name" . }}
  # A shard that needs a restore is not ready, and the restore needs all the others.
  podManagementPolicy: Parallel
  updateStrategy: {type: {{ $server.updateStrategy }}}
  selector:
    matchLabels: {{- include "embedshard.selector" (list . "shard") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "embedshard.labels" (list . "shard") | nindent 8 }}
        {{- include "embedshard.clientLabel" . | nindent 8 }}
      annotations: {{- toYaml $server.podAnnotations | nindent 8 }}
    spec:
      {{- include "embedshard.podSettings" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ int64 $server.terminationGracePeriodSeconds }}
      {{- range $key, $value := pick $server "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: shard
          image: {{ include "embedshard.image" . | quote }}
          {{- include "embedshard.containerSettings" . | nindent 10 }}
          command: [embedshard-server]
          args:
            - --listen=0.0.0.0:7470
            - --health_listen=0.0.0.0:8470
            - --metrics_listen=0.0.0.0:9470
            - --shard_index=$(SHARD_INDEX)
            - --shard_count={{ .Values.shards }}
            - --device={{ ternary "cuda:0" "cpu" .Values.gpu.enabled }}
            - --cpu_threads={{ $server.cpuThreads }}
            - --checkpoint_dir=/var/lib/embedshard
            - --log_format={{ $server.logFormat }}
            {{- if .Values.tls.enabled }}
            - --tls_cert_file=/run/embedshard/tls/tls.crt
            - --tls_key_file=/run/embedshard/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls_client_ca_file=/run/embedshard/tls/ca.crt
            {{- end }}
            {{- if .Values.tokens.enabled }}
            - --token_file=/run/embedshard/tokens/token
            - --read_only_token_file=/run/embedshard/tokens/read-only-token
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
            - name: SHARD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            {{- include "embedshard.clientEnvironment" . | nindent 12 }}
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
          resources: {{- include "embedshard.resources" (list . $server.resources 1) | nindent 12 }}
          volumeMounts:
            - {name: checkpoints, mountPath: /var/lib/embedshard, subPath: shards}
            {{- include "embedshard.clientMount" . | nindent 12 }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /run/embedshard/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tokens.enabled }}
            - {name: tokens, mountPath: /run/embedshard/tokens, readOnly: true}
            {{- end }}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ include "embedshard.claim" . | quote }}}
        {{- include "embedshard.clientVolume" . | nindent 8 }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret: {secretName: {{ include "embedshard.tlsSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
        {{- if .Values.tokens.enabled }}
        - name: tokens
          secret: {secretName: {{ include "embedshard.tokenSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
