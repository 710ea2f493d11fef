# How many shards the fleet starts with. Leave it as it is once the fleet holds tables.
shards: 2
# How many shards have pods, if not that many. See "Growing and shrinking" in docs/deployment.md.
servers: 0
# Copies of each shard, 1 to 3, each on a different node. To change it, see "Replicas" there.
replicas: 1

# These apply when there is more than one copy.
replication:
  # How long a copy may be silent before the others go on without it.
  failoverTimeout: 2s
  # No two copies of a shard run on nodes that have the same value of this label.
  topologyKey: kubernetes.io/hostname
  # RollingUpdate restarts one copy of a shard at a time, each once the one before is ready.
  updateStrategy: RollingUpdate
  # The arbiter, which records who is primary. With no endpoints, it is the checkpoint volume.
  etcd:
    # Each is HOST:PORT.
    endpoints: []
    # Must be this fleet's alone. Empty means <namespace>/<name>.
    keyPrefix: ""
    # Turns TLS on. Holds ca.crt, and with mutual also the shards' tls.crt and tls.key.
    tlsSecret: ""
    mutual: false

image:
  # Build deploy/Dockerfile and push it to your own registry.
  repository: embedshard
  # Empty means <appVersion>-gpu, or <appVersion>-cpu if gpu.enabled is false.
  tag: ""
  # As in sha256:..., to pin the image.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # One for each copy of each shard.
  enabled: true
  resource: nvidia.com/gpu

server:
  logFormat: json
  # Threads for the CPU's kernels. 0 means one for each core.
  cpuThreads: 0
  # Each becomes the server's flag of that name, as in `max_ticket_bytes: 8GiB` or `max_tables: 100`.
  limits: {}
  extraArgs: []
  # Memory must cover messages in flight, and on the CPU or with a GPU budget also the tables.
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # A stopping shard saves its state. If this runs out first, the fleet needs a restore.
  terminationGracePeriodSeconds: 900
  # With OnDelete, an upgrade takes effect when you delete the pods. RollingUpdate waits for each
  # pod to be ready, so it stops at a shard that needs a restore. With replicas,
  # replication.updateStrategy applies instead.
  updateStrategy: OnDelete
  # The pod's settings. `checkpoints.pod` and `trainer` take all of these too.
  # Some clusters give GPUs only to a runtime class, such as "nvidia".
  runtimeClassName: ""
  serviceAccountName: ""
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # Each is a container's `env` entry.
  extraEnv: []
  topologySpreadConstraints: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

tls:
  enabled: true
  # Holds tls.crt, tls.key and ca.crt, for *.<name>.<namespace>.svc.<clusterDomain>. Empty makes one.
  # With mutual and replicas, the certificate needs the client auth usage too.
  existingSecret: ""
  # Also requires of each client a certificate signed by ca.crt.
  mutual: false
  # With mutual and existingSecret: holds the tls.crt and tls.key of the chart's own clients.
  existingClientSecret: ""

tokens:
  enabled: true
  # Holds token and read-only-token. With replicas it holds a third, different one as peer-token,
  # which mutual TLS without tokens needs too. Empty makes one.
  existingSecret: ""

# Must be true to run without TLS, or with neither tokens nor mutual TLS.
insecure: false

checkpoints:
  # One volume that all shards share. The chart's own claim outlives `helm uninstall`.
  volume:
    existingClaim: ""
    storageClassName: ""
    accessMode: ReadWriteMany
    size: 500Gi
  # In cron's syntax. Empty saves only on request.
  schedule: "*/10 * * * *"
  keep: 3
  incremental: false
  deadlineSeconds: 3600
  # `resources` and the pod's settings, as under `server`, whose tolerations are the default.
  pod: {}

disruptionBudget:
  enabled: true
  # 0 makes a node's drain wait until you have deleted its shards yourself. With replicas, each shard
  # has a budget of its own, of at most one copy.
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may call the shards, besides this namespace's pods that have the label <name>-client=true.
  clientsFrom: []
  # Who may read the metrics, which have neither TLS nor a token.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where replication.etcd runs. Empty lets the shards reach its ports on any address.
  etcdTo: []

monitoring:
  # These two need the Prometheus Operator, and the rules need the ServiceMonitor's job label.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap with the label grafana_dashboard=1, for Grafana's sidecar.
  dashboard: false
  scrapeInterval: 15s
  # For all three: whatever your Prometheus selects them by.
  labels: {}

# An example Job: examples/pytorch/dlrm.py under torchrun. Delete it before changing its settings.
trainer:
  enabled: false
  # Empty means the shards' image, with "-trainer" in place of its tag's "-gpu" or "-cpu".
  image: ""
  nodes: 2
  # With gpu.enabled, each process has a GPU.
  processesPerNode: 1
  maxRestarts: 10
  # The script and its arguments. /var/lib/trainer is a folder of the checkpoint volume.
  args:
    - /opt/examples/dlrm.py
    - --checkpoint_dir=/var/lib/trainer
    - --checkpoint_every=20
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []

clusterDomain: cluster.local

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
