"""Writes both sets of dashboards into the folder given: with the rules, and without them."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards import fleet, node, promql, run, runbook
from tools.rules.for_dashboards import on_one_line

# The SDK fills these in for every variable and table, and Grafana's schema does not have them.
_NOT_IN_THE_SCHEMA = {"auto", "auto_count", "auto_min", "footer"}
_LONG_QUERY = 8192  # characters. Nobody reads such a query
_SETS = {"dashboards": promql.without_rules, "dashboards-with-rules": on_one_line}


def _finish(rewrite: Callable[[str], str], matchers: str, fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("placement") == "inControlsMenu":  # its default for links, which hides them
        del fields["placement"]
    if "expr" in fields:
        query = promql.narrowed(rewrite(fields["expr"]), matchers)
        fields["expr"] = promql.shortened(query) if len(query) > _LONG_QUERY else query
    if fields.get("type") == "query":  # a variable
        fields["query"] = rewrite(fields["query"])
    return {key: value for key, value in fields.items() if key not in _NOT_IN_THE_SCHEMA}


for name, module in {"fleet": fleet, "run": run, "node": node, "runbook": runbook}.items():
    built = json.dumps(module.build().build(), cls=JSONEncoder)
    for folder, rewrite in _SETS.items():
        finish = partial(_finish, rewrite, promql.THE_RUN if module is run else "")
        text = json.dumps(json.loads(built, object_hook=finish), indent=2, sort_keys=True)
        path = Path(sys.argv[1], folder, f"perfd-{name}.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text + "\n")
