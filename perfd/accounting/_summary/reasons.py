"""Says why a figure is absent: in words for people, and as a code for programs."""

from collections.abc import Sequence
from typing import NamedTuple

from perfd.accounting._kinds import AMBIGUOUS_SCOPE, DUPLICATE_RANK, UNKNOWN_PEAK, Kind
from perfd.accounting._state.roster import Roster
from perfd.accounting.views import Finding, RunState


class Reason(NamedTuple):
    code: str  # a part of the API: never change one
    text: str


TOO_EARLY = Reason("too_early", "No whole step has been timed after warm-up.")
TOO_SHORT = Reason("too_early", "The steps after warm-up took too little time to give a rate.")
NO_FLOPS = Reason(
    "no_flops",
    "One rank or more reports no valid flops. If a callback counts them, its log says why.",
)
NO_TOKENS = Reason("no_tokens", "The run reports no valid tokens.")
OTHER_RANKS = Reason("waiting_for_ranks", "Only one of the node's ranks has been heard so far.")
ABOVE_PEAK = Reason(
    "above_peak", "The FLOPs that are reported, with padding and recomputation, exceed the peak."
)
NO_ENERGY = Reason(
    "no_energy", "Energy is known only to a daemon that reads the GPUs of the ranks that it hears."
)
UNTIMED = Reason(
    "untimed",
    "A rank's snapshots do not say where its time goes: its client is older than this daemon.",
)
NO_STATE = Reason(
    "no_state",
    "The run was restarted or resumed, and no state was loaded. Put perfd.client.state_dict() in "
    "its checkpoints, and pass it to load_state_dict().",
)
NO_PHASES = Reason(
    "no_phases",
    "No phase of the step is timed. perfd times them in PyTorch, under `perfd run`, attach() or "
    "its callbacks. Elsewhere, mark them with perfd.client.phase().",
)
PHASES_OFF = Reason("phases_off", "PERFD_PHASES=0 has turned the timing of phases off.")
SOME_PHASES = Reason(
    "some_phases", "Only some of the ranks or attempts time their forward and backward passes."
)
NO_COMMON_STEP = Reason(
    "no_common_step",
    "The ranks have not timed a step in common, so the transfer cannot be told from waiting.",
)
ALL_IS_UPDATE = Reason(
    "all_is_update",
    "Each named phase holds a module's call with gradients on, or lies inside one, so it counts as "
    "a part of the update. Run generation under torch.no_grad().",
)
UPDATE_ABOVE_PEAK = Reason(
    "above_peak", "The FLOPs do not fit into the time outside named phases. One may hold training."
)


def no_live_rank(state: RunState) -> Reason:
    return Reason("no_live_rank", f"No rank is live: the run's state is {state}.")


class Withheld(NamedTuple):
    """The reasons to withhold a run's figures, each None if there is none."""

    everything: Reason | None
    mfu: Reason | None
    why_uncounted: str | None = None  # in the words of a rank's integration

    def explain(self, reason: Reason) -> Reason:
        """Return the reason, with the integration's own words if it gave any."""
        why = self.why_uncounted
        return reason._replace(text=f"perfd counts no FLOPs: {why}.") if why else reason

    @classmethod
    def of(cls, roster: Roster, findings: Sequence[Finding]) -> "Withheld":
        """Decide from the roster, so that a failed detector cannot let a wrong number through."""
        ranks = roster.reporting_ranks

        def reason(kind: Kind, otherwise: Reason | None = None) -> Reason:
            worded = (Reason(f.kind, f.message) for f in findings if f.kind == kind.name)
            return next(worded, otherwise or Reason(kind.name, f"The run's problem: {kind.title}."))

        everything = None
        if roster.clashes:
            everything = reason(DUPLICATE_RANK)
        elif any(process.attempt.ranks_disagree for process in ranks):
            everything = reason(AMBIGUOUS_SCOPE)
        elif any(process.is_ambiguous for process in ranks):
            everything = reason(AMBIGUOUS_SCOPE, OTHER_RANKS)
        has_no_peak = any(p.has_reported and p.device_peak.problem for p in roster.current)
        why = next(filter(None, (p.snapshot.why_uncounted for p in roster.representative)), None)
        return cls(everything, reason(UNKNOWN_PEAK) if has_no_peak else None, why)
