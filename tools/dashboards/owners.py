"""Applies Fleet's filters for a run's labels to a query."""

from tools.dashboards import promql

_FILTERS = 'label_team=~"$team",label_user=~"$user",label_$label=~"$value"'
OWNERS = promql.labels(_FILTERS)
# `@ end()` picks the runs once for the whole range.
LARGEST = f"""topk(10, sum_over_time(run:perfd_live:devices{{run=~"$runs"}}[$__range] @ end())
    and on (run) last_over_time({promql.LABELS}{{{_FILTERS}}}[$__range] @ end()))"""


def owned(query: str, window: str = "$__range") -> str:
    return f"({query}) and on (run) last_over_time({promql.LABELS}{{{_FILTERS}}}[{window}])"
