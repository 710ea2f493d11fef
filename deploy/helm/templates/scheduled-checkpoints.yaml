{{- $checkpoints := .Values.checkpoints }}
{{- if $checkpoints.schedule }}
{{- $pod := $checkpoints.pod | default dict | deepCopy }}
{{- $_ := set $pod "tolerations" ($pod.tolerations | default .Values.server.tolerations) }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "embedshard.name" . }}-checkpoint
  labels: {{- include "embedshard.labels" (list . "checkpoint") | nindent 4 }}
spec:
  schedule: {{ quote $checkpoints.schedule }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: {{ int64 $checkpoints.deadlineSeconds }}
      template:
        metadata:
          {{- $labels := include "embedshard.labels" (list . "checkpoint") | fromYaml }}
          {{- include "embedshard.podMetadata" (list . $labels $pod) | nindent 10 }}
        spec:
          {{- include "embedshard.podSettings" (list . $pod) | nindent 10 }}
          restartPolicy: Never
          # The shards write the files, so this needs neither the volume nor a GPU.
          containers:
            - name: save
              image: {{ include "embedshard.image" . | quote }}
              {{- include "embedshard.containerSettings" . | nindent 14 }}
              command: [embedshard]
              args:
                - save
                - --keep={{ int64 $checkpoints.keep }}
                {{- if $checkpoints.incremental }}
                - --incremental
                {{- end }}
              env:
                {{- include "embedshard.clientEnvironment" . | nindent 16 }}
                {{- include "embedshard.extraEnvironment" $pod | nindent 16 }}
              resources: {{ $pod.resources | default (dict "requests" (dict "cpu" "100m" "memory" "128Mi")) | toJson }}
              volumeMounts: {{- include "embedshard.clientMount" . | nindent 16 }}
          volumes: {{- include "embedshard.clientVolume" . | nindent 12 }}
{{- end }}
