apiVersion: 1
providers:
  - name: torchkiln
    type: file
    options: {path: /etc/grafana/dashboards}
