# Optional: the dashboards work with any Prometheus data source.
# Grafana fills in PERFD_PROMETHEUS_URL from its own environment.
apiVersion: 1
datasources:
  - name: perfd
    uid: perfd-prometheus
    type: prometheus
    access: proxy
    url: $PERFD_PROMETHEUS_URL
    jsonData:
      timeInterval: 15s # the scrape interval, from which Grafana sizes its rate windows
