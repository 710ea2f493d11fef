global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: embedshard # The alerts select this name.
    static_configs:
      - targets: ["shard-0:9470", "shard-1:9470"]
    file_sd_configs:
      - files: [copies.yml] # The other copies. Only compose.replicas.yaml mounts it.
