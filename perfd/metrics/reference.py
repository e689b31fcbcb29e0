"""Prints docs/metrics.md: `python -m perfd.metrics.reference`."""

from perfd.metrics.catalog import GROUPS

_INTRODUCTION = """\
# Metrics

<!-- Generated from perfd/metrics/catalog.py by `make docs`. -->

`GET /metrics` serves these series. They use base units, and ratios go from 0 to 1. An unknown value
is absent, never 0. [What the numbers mean](meanings.md) has definitions and queries.

The reply is Prometheus's text format, or OpenMetrics if the `Accept` header asks for it. It is
gzipped if `Accept-Encoding` allows that. Prometheus sends both headers by itself.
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
        lines += ["| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
        for metric in group.metrics:
            name, labels = group.prefix + metric.name, ", ".join(group.labels + metric.labels)
            lines.append(f"| `{name}` | {metric.kind} | {labels} | {metric.help} |")
        lines.append("")
    return "\n".join([*lines, _PROCESS])


if __name__ == "__main__":
    print(markdown(), end="")
