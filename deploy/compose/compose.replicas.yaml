# Gives each shard 2 or 3 copies. Start it with ./up --replicas=N, which sets REPLICAS and turns on
# the profile replicas-N. shard-0 and shard-1 are each shard's copy 0.
x-copy: &copy
  entrypoint:
    - embedshard-server
    - --listen=0.0.0.0:7470
    - --metrics_listen=0.0.0.0:9470
    - --health_listen=127.0.0.1:8470
    - --shard_count=2
    - --checkpoint_dir=/var/lib/embedshard
    - --tls_cert_file=/run/secrets/tls.crt
    - --tls_key_file=/run/secrets/tls.key
    - --token_file=/run/secrets/token
    - --read_only_token_file=/run/secrets/read-only-token
    - --replica_index=0 # Of two flags with one name, the later holds.
    - --replica_count=${REPLICAS:?want 2 or 3}
    - --peers=shard-{i}-{r}:7470
    - --peer_token_file=/run/secrets/peer-token
    - --peer_tls_ca_file=/run/secrets/ca.crt
    - --peer_tls_server_name=embedshard
  secrets: [tls.crt, tls.key, token, read-only-token, peer-token, ca.crt]

# What compose.yaml gives to copy 0.
x-other-copy: &other-copy
  <<: *copy
  image: embedshard:cpu
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  volumes: ["checkpoints:/var/lib/embedshard"]
  stop_grace_period: 10m

services:
  shard-0:
    <<: *copy
    networks: {default: {aliases: [shard-0-0]}}

  shard-1:
    <<: *copy
    networks: {default: {aliases: [shard-1-0]}}

  shard-0-1:
    <<: *other-copy
    profiles: [replicas-2, replicas-3]
    command: [--shard_index=0, --replica_index=1, --device=cpu]
    ports: ["127.0.0.1:7472:7470"]

  shard-1-1:
    <<: *other-copy
    profiles: [replicas-2, replicas-3]
    command: [--shard_index=1, --replica_index=1, --device=cpu]
    ports: ["127.0.0.1:7473:7470"]

  shard-0-2:
    <<: *other-copy
    profiles: [replicas-3]
    command: [--shard_index=0, --replica_index=2, --device=cpu]
    ports: ["127.0.0.1:7474:7470"]

  shard-1-2:
    <<: *other-copy
    profiles: [replicas-3]
    command: [--shard_index=1, --replica_index=2, --device=cpu]
    ports: ["127.0.0.1:7475:7470"]

  checkpoints:
    environment:
      EMBEDSHARD_ADDRESSES: shard-{i}-{r}:7470

  prometheus:
    volumes: ["./copies/${REPLICAS}.yml:/etc/prometheus/copies.yml:ro"]

secrets:
  peer-token: {file: credentials/peer-token}
