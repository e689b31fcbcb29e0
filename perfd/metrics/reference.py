"""Prints docs/metrics.md: `python -m perfd.metrics.reference`."""

from perfd.metrics.catalog import GROUPS

_INTRODUCTION = """\
# Metrics

<!-- Generated from perfd/metrics/catalog.py by `make docs`. -->

`GET /metrics` serves these series, as Prometheus text or OpenMetrics. Names that end in `_total`
are counters, and the others are gauges. They use base units, and ratios go from 0 to 1. An unknown
value is absent, never 0. [What the numbers mean](meanings.md) has definitions and queries.
"""
_PROCESS = """\
## `process_*`

On Linux, the daemon also exports prometheus-client's standard series for its own process, such as
`process_cpu_seconds_total`, `process_resident_memory_bytes` and `process_open_fds`.
"""


def markdown() -> str:
    lines = [_INTRODUCTION]
    for group in GROUPS:
        lines += [f"## `{group.prefix}*`", "", group.note, ""]
        lines += ["| Metric | Meaning |", "|---|---|"]
        for metric in group.metrics:
            labels = ",".join(group.labels + metric.labels)
            series = group.prefix + metric.name + (f"{{{labels}}}" if labels else "")
            lines.append(f"| `{series}` | {metric.help} |")
        lines.append("")
    return "\n".join([*lines, _PROCESS])


if __name__ == "__main__":
    print(markdown(), end="")
