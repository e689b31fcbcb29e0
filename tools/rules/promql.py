"""Small pieces of PromQL, and the form of a rule that only the dashboards read."""

from collections.abc import Callable
from dataclasses import dataclass

from perfd.accounting._state.peer_pauses import PAUSES
from perfd.accounting.views import STATES

STATE_CODES: dict[str, int] = {state: code for code, state in enumerate(STATES, 1)}
ANY_PAUSE = "|".join(PAUSES)  # for a matcher
INTERVAL_SECONDS = 30  # between evaluations

# Takes a range with its brackets, such as "[$__range]", and returns an expression.
OverSpan = Callable[[str], str]


@dataclass(frozen=True)
class Record:
    """A recording rule, and what stands in for it on the dashboards that have no rules."""

    name: str
    comment: str
    expr: str
    in_range: OverSpan | None = None  # in place of the one range function that panels apply to it
    now: str | None = None  # in place of its name alone. Default: `expr`


def labelled(expression: str, label: str, value: str) -> str:
    return f'label_replace({expression}, "{label}", "{value}", "", "")'


def copied(expression: str, label: str, source: str) -> str:
    return f'label_replace({expression}, "{label}", "$1", "{source}", "(.+)")'
