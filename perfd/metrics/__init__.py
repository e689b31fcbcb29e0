"""The catalog of metrics, and their Prometheus exposition."""
