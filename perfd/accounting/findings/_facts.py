"""Defines the input of every detector."""

from dataclasses import dataclass
from functools import cached_property

from perfd.accounting._evidence.trouble import Trouble
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.roster import Roster
from perfd.accounting._windows.phase_times import ratios
from perfd.accounting.findings._peers import Comparison, peers_medians


@dataclass(frozen=True)
class RunFacts:
    roster: Roster
    now: float
    mfu_ratio: float | None = None  # not known yet to the kinds that withhold it

    @cached_property
    def trouble(self) -> Trouble:
        return Trouble.of(self.roster, self.now)

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.roster.current)

    @cached_property
    def phases(self) -> dict[RankProcess, dict[str, float]]:
        """Each rank's recent step time by phase, as shares. A rank that has ended counts too."""
        pairs = ((each, ratios(each.phases.recent)) for each in self.roster.reporting_ranks)
        return {process: shares for process, shares in pairs if shares}

    def excess(self, process: RankProcess, name: str) -> float:
        """Return the share of a step that a rank spends in a phase, beyond its peers' share."""
        shares = {each: by_phase.get(name, 0) for each, by_phase in self.phases.items()}
        return shares.get(process, 0) - peers_medians(shares).get(process, 0)
