apiVersion: 1
providers:
  - name: embedshard
    type: file
    options:
      path: /etc/grafana/dashboards
