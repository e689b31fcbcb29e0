apiVersion: 1
providers:
  - name: perfd
    folder: perfd
    type: file
    options:
      path: /etc/perfd/dashboards # where the JSON files are, as Grafana sees them
