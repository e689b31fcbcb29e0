# The daemons to scrape. Prometheus reloads this file when it changes.
- targets: ["host.docker.internal:9473"]
  labels: { instance: this-machine }
# - targets: ["node2:9473", "node3:9473"]
