"""Writes every dashboard into the folder given."""

import json
import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards import fleet, node, run

# The SDK fills these in for every variable and table, and Grafana's schema does not have them.
_NOT_IN_THE_SCHEMA = {"auto", "auto_count", "auto_min", "footer"}


def _tidy(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("placement") == "inControlsMenu":  # its default for links, which hides them
        del fields["placement"]
    return {key: value for key, value in fields.items() if key not in _NOT_IN_THE_SCHEMA}


for name, module in {"fleet": fleet, "run": run, "node": node}.items():
    board = json.loads(json.dumps(module.build().build(), cls=JSONEncoder), object_hook=_tidy)
    text = json.dumps(board, indent=2, sort_keys=True)
    Path(sys.argv[1], f"perfd-{name}.json").write_text(text + "\n")
