# The daemons to scrape. Prometheus picks up a change by itself.
- targets: ["host.docker.internal:9473"]
  labels: { instance: this-machine }
# - targets: ["node2:9473", "node3:9473"]
