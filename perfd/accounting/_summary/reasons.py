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
OTHER_RANKS = Reason(
    "waiting_for_ranks", "Only one of the node's ranks has reported to the daemon so far."
)
ABOVE_PEAK = Reason(
    "above_peak", "The reported FLOPs, with padding and recomputation, exceed the peak."
)
NO_ENERGY = Reason(
    "no_energy",
    "The energy is unknown, because this daemon does not read the GPUs that the run's ranks use.",
)
UNTIMED = Reason(
    "untimed",
    "A rank does not report where its time goes, because its client is older than this daemon.",
)
NO_STATE = Reason(
    "no_state",
    "The run was restarted or resumed, but its earlier totals were not loaded. Save "
    "perfd.client.state_dict() in each checkpoint, and pass it to load_state_dict().",
)
NO_PHASES = Reason(
    "no_phases",
    "No phase of the step is timed. In PyTorch, perfd times the phases under `perfd run`, attach() "
    "or a PerfdCallback. In other code, time them with perfd.client.phase().",
)
PHASES_OFF = Reason("phases_off", "PERFD_PHASES=0 has turned off the timing of phases.")
SOME_PHASES = Reason(
    "some_phases", "Only some of the ranks or attempts time their forward and backward passes."
)
NO_COMMON_STEP = Reason(
    "no_common_step",
    "No step was timed by all ranks, so perfd cannot separate transfer time from waiting time.",
)
ALL_IS_UPDATE = Reason(
    "all_is_update",
    "Every named phase counts as a part of the update, because it contains a module call with "
    "gradients on, or is inside such a call. Run generation under torch.no_grad().",
)
UPDATE_ABOVE_PEAK = Reason(
    "above_peak",
    "The FLOPs exceed the peak in the time outside named phases. A named phase may contain "
    "training.",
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
            return next(
                worded, otherwise or Reason(kind.name, f"The run has a problem: {kind.title}.")
            )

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
