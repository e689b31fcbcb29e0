"""Generates grafana/dashboards/ with Grafana's foundation SDK: `make dashboards`."""
