apiVersion: v1
kind: Service
metadata:
  name: {{ include "embedshard.name" . }}
  labels: {{- include "embedshard.labels" (list . "shard") | nindent 4 }}
spec:
  clusterIP: None
  # So that a restore, and Prometheus, can reach a shard that needs one, and a primary a new copy.
  publishNotReadyAddresses: true
  selector: {{- include "embedshard.selector" (list . "shard") | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 9470, targetPort: metrics}
