"""The Prometheus exposition. The only package that imports prometheus_client."""
