{{- $trainer := .Values.trainer }}
{{- if $trainer.enabled }}
{{- $name := printf "%s-trainer" (include "embedshard.name" .) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "embedshard.labels" (list . "trainer") | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $trainer.nodes }}
  parallelism: {{ $trainer.nodes }}
  backoffLimit: {{ mul $trainer.nodes $trainer.maxRestarts }}
  template:
    metadata:
      {{- $labels := include "embedshard.labels" (list . "trainer") | fromYaml }}
      {{- include "embedshard.podMetadata" (list . $labels $trainer) | nindent 6 }}
    spec:
      {{- include "embedshard.podSettings" (list . $trainer) | nindent 6 }}
      subdomain: {{ $name }}
      restartPolicy: Never
      {{- include "embedshard.makeFolder" (list . (include "embedshard.trainerImage" .) "trainer") | nindent 6 }}
      containers:
        - name: trainer
          image: {{ include "embedshard.trainerImage" . | quote }}
          {{- include "embedshard.containerSettings" . | nindent 10 }}
          command:
            - torchrun
            - --nnodes={{ $trainer.nodes }}
            - --nproc-per-node={{ $trainer.processesPerNode }}
            - --max-restarts={{ $trainer.maxRestarts }}
            - --rdzv-backend=c10d
            - --rdzv-id={{ $name }}
            - --rdzv-endpoint={{ $name }}-0.{{ $name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:29400
            - --local-addr=$(POD_IP)
          args: {{- toYaml $trainer.args | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Or the nodes could not meet again after a restart.
            - {name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE, value: "1"}
            - {name: HOME, value: /tmp}
            - {name: USER, value: embedshard}
            {{- include "embedshard.clientEnvironment" . | nindent 12 }}
            {{- include "embedshard.extraEnvironment" $trainer | nindent 12 }}
          resources: {{- include "embedshard.resources" (list . $trainer.resources $trainer.processesPerNode) | nindent 12 }}
          volumeMounts:
            - {name: checkpoints, mountPath: /var/lib/trainer, subPath: trainer}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "embedshard.clientMount" . | nindent 12 }}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ include "embedshard.claim" . | quote }}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- include "embedshard.clientVolume" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "embedshard.labels" (list . "trainer") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "embedshard.selector" (list . "trainer") | nindent 4 }}
{{- if .Values.networkPolicy.enabled }}
---
# PyTorch's rendezvous and collectives have no authentication, so only trainers may reach trainers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "embedshard.labels" (list . "trainer") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "embedshard.selector" (list . "trainer") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "embedshard.selector" (list . "trainer") | nindent 14 }}
{{- end }}
{{- end }}
