{{- $checkpoints := .Values.checkpoints }}
{{- if $checkpoints.schedule }}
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
          labels:
            {{- include "embedshard.labels" (list . "checkpoint") | nindent 12 }}
            {{- include "embedshard.clientLabel" . | nindent 12 }}
        spec:
          {{- include "embedshard.podSettings" . | nindent 10 }}
          restartPolicy: Never
          {{- with .Values.server.tolerations }}
          tolerations: {{- toYaml . | nindent 12 }}
          {{- end }}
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
              env: {{- include "embedshard.clientEnvironment" . | nindent 16 }}
              resources:
                requests: {cpu: 100m, memory: 128Mi}
              volumeMounts: {{- include "embedshard.clientMount" . | nindent 16 }}
          volumes: {{- include "embedshard.clientVolume" . | nindent 12 }}
{{- end }}
