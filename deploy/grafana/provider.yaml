apiVersion: 1
providers:
  - name: coppice
    type: file
    options: {path: /etc/grafana/dashboards}
