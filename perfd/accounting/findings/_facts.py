"""Defines the input of every detector."""

from dataclasses import dataclass
from functools import cached_property

from perfd.accounting._state.roster import Roster
from perfd.accounting.findings._peers import Comparison


@dataclass(frozen=True)
class RunFacts:
    roster: Roster
    now: float
    mfu_ratio: float | None = None  # not known yet to the kinds that withhold it

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.roster.current)
