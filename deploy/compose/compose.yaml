# Two CPU shards with TLS and tokens, scheduled checkpoints, Prometheus and Grafana. Start it with
# ./up, which makes the credentials. Ports are published on the host's loopback only.
name: embedshard

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-image: &image
  image: embedshard:cpu
  pull_policy: never

x-shard: &shard
  <<: [*locked-down, *image]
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
  secrets: [tls.crt, tls.key, token, read-only-token]
  volumes: ["checkpoints:/var/lib/embedshard"]
  stop_grace_period: 10m # A shard saves its state as it stops.

services:
  shard-0:
    <<: *shard
    build: # The other services use this image too.
      context: ../..
      dockerfile: deploy/Dockerfile
      target: cpu
    pull_policy: build
    command: [--shard_index=0, --device=cpu]
    ports: ["127.0.0.1:7470:7470"]

  shard-1:
    <<: *shard
    command: [--shard_index=1, --device=cpu]
    ports: ["127.0.0.1:7471:7470"]

  # Also the CLI: docker compose run --rm checkpoints status
  checkpoints:
    <<: [*locked-down, *image]
    entrypoint: [embedshard]
    command: [save, --every=10m, --keep=3]
    environment:
      EMBEDSHARD_ADDRESSES: shard-{i}:7470
      EMBEDSHARD_TLS_CA_FILE: /run/secrets/ca.crt
      EMBEDSHARD_TLS_SERVER_NAME: embedshard
      EMBEDSHARD_TOKEN_FILE: /run/secrets/token
    secrets: [ca.crt, token]
    # Of the whole fleet: it fails while saves do, or while a shard needs a restore.
    healthcheck: {test: [CMD, embedshard, status], interval: 10s, timeout: 30s}
    depends_on:
      shard-0: {condition: service_healthy}
      shard-1: {condition: service_healthy}

  prometheus:
    <<: *locked-down
    image: docker.io/prom/prometheus:v2.53.0
    entrypoint: [prometheus]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *locked-down
    image: docker.io/grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embedshard.json
    secrets: [grafana-password]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/embedshard.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/embedshard.yml:ro
      - ../helm/monitoring/dashboard.json:/etc/grafana/dashboards/embedshard.json:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]

volumes:
  checkpoints:
  grafana:
  prometheus:

secrets:
  ca.crt: {file: credentials/ca.crt}
  grafana-password: {file: credentials/grafana-password}
  read-only-token: {file: credentials/read-only-token}
  tls.crt: {file: credentials/tls.crt}
  tls.key: {file: credentials/tls.key}
  token: {file: credentials/token}
