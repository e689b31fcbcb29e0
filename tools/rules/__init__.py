"""Generates the Prometheus rules from template.yaml, with the daemon's states and thresholds."""

import string
from pathlib import Path

from perfd.accounting._kinds import KINDS
from perfd.accounting.views import STATES

STATE_CODES: dict[str, int] = {state: code for code, state in enumerate(STATES, 1)}

_HEADER = "# Generated from tools/rules/template.yaml by `make dashboards`.\n"
_FRACTIONS = {0.1: "a tenth", 0.5: "half"}


class _Template(string.Template):
    """Fills in `@{slow_device.threshold}`. Prometheus's own templates use the dollar sign."""

    delimiter = "@"
    braceidpattern = r"[a-z_.]+"


def _in_words(share: float) -> str:
    return _FRACTIONS.get(share, f"{share:.0%}")


def _state_terms() -> str:
    """Return PromQL that turns each state into its code. `running` is last, which is quicker."""
    states = sorted(STATES, key=lambda state: state == "running")
    terms = (
        f'{STATE_CODES[state]} * (perfd_run_state{{state="{state}"}} == 1)' for state in states
    )
    return "\n            or ".join(terms)


def render() -> str:
    values = {f"code.{state}": str(code) for state, code in STATE_CODES.items()}
    for name, kind in KINDS.items():
        values[f"{name}.threshold"] = f"{kind.threshold:g}"
        values[f"{name}.min_cost"] = f"{kind.min_cost:g}"
        values[f"{name}.share"] = _in_words(kind.threshold)
        values[f"{name}.rest"] = _in_words(1 - kind.threshold)
    template = _Template(Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"))
    return _HEADER + template.substitute(values, state_terms=_state_terms())
