"""Prints docs/metrics.md: `python -m perfd.metrics.reference`."""

from perfd.metrics.catalog import GROUPS

_INTRODUCTION = """\
# Metrics

<!-- Generated from perfd/metrics/catalog.py by `make docs`. -->

`GET /metrics` serves these, in base units and with ratios from 0 to 1. What is not known is
absent, never 0. [What the numbers mean](meanings.md) has the definitions and the queries.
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
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
