"""Works out a run's live and overall figures, and the reason for each one that is absent."""

from dataclasses import replace
from typing import NamedTuple

from perfd.accounting._state.peak_shares import (
    PeakShares,
    shares,
    tokens_per_second_without_checkpoints,
)
from perfd.accounting._state.roster import Roster
from perfd.accounting._state.totals import Total, overall_rates
from perfd.accounting._summary.phases import Breakdown, Holdups, breakdown, holdups_of, losses
from perfd.accounting._summary.rates import live_rates
from perfd.accounting._summary.reasons import (
    ABOVE_PEAK,
    NO_ENERGY,
    NO_FLOPS,
    NO_TOKENS,
    TOO_EARLY,
    TOO_SHORT,
    UNTIMED,
    Reason,
    Withheld,
    no_live_rank,
)
from perfd.accounting._windows.window import SHORTEST_RATE_SECONDS
from perfd.accounting.views import Overall, Rates, Use

_DAY_SECONDS = 86_400


class Live(NamedTuple):
    rates: Rates
    peak_share_ratio: dict[Use, float] | None
    breakdown: Breakdown
    absent: dict[str, Reason]  # by field name


def live_and_overall(roster: Roster, total: Total, withheld: Withheld) -> tuple[Live, Overall]:
    """Return the figures of the latest window, and those since warm-up."""
    rates = _without_mfu(overall_rates(total.sums), withheld)
    too_soon = TOO_SHORT if total.sums.steps else TOO_EARLY
    never_timed = None if total.sums.seconds >= SHORTEST_RATE_SECONDS else too_soon
    no_rates = withheld.everything or never_timed
    absent = _reasons(rates, no_rates, withheld)
    holdups = holdups_of(roster.reporting_ranks)
    live = _live(roster, total, holdups, withheld, no_rates, absent.get("mfu_ratio"))
    return live, _overall(roster, total, holdups, rates, absent, no_rates)


def _live(
    roster: Roster,
    total: Total,
    holdups: Holdups,
    withheld: Withheld,
    no_rates: Reason | None,
    no_mfu: Reason | None,
) -> Live:
    """Return the live figures. The last two say why the run lacks those overall, if it does."""
    has_rate = any(process.has_rate for process in roster.live)
    is_preparing = roster.state == "starting" and not has_rate
    processes = [] if withheld.everything or is_preparing else roster.live
    world_devices = roster.representative[0].world_devices
    rates = _without_mfu(live_rates(processes, world_devices, roster.blocked), withheld)
    gone = None if roster.live else no_live_rank(roster.state)
    early = None if has_rate else TOO_SHORT if total.sums.steps else TOO_EARLY
    absent = _reasons(rates, withheld.everything or gone or early, withheld)
    peak_shares = _shares(total.latest_split, no_mfu, absent)
    parts = breakdown(total.latest_phases, holdups, peak_shares, absent, no_rates)
    return Live(rates, peak_shares, parts, absent)


def _overall(
    roster: Roster,
    total: Total,
    holdups: Holdups,
    rates: Rates,
    absent: dict[str, Reason],
    no_rates: Reason | None,
) -> Overall:
    sums, tokens, tokens_per_joule = total.sums, rates.tokens_per_second, None
    peak_shares = _shares(total.split, absent.get("mfu_ratio"), absent)
    parts = breakdown(total.phases, holdups, peak_shares, absent, no_rates)
    main_delay = roster.representative[0].peers.waits.main_delay
    if sums.joules_with_tokens > 0 and tokens is not None:
        tokens_per_joule = sums.tokens_with_energy / sums.joules_with_tokens
    elif any(process.device_peak.uuids for process in roster.representative):
        absent["tokens_per_joule"] = absent.get("tokens_per_second", NO_ENERGY)
    return Overall(
        **vars(rates),
        tokens_per_second_without_checkpoints=tokens_per_second_without_checkpoints(
            total.split, tokens
        ),
        tokens_per_day=tokens and tokens * _DAY_SECONDS,
        peak_share_ratio=peak_shares,
        **parts._asdict(),
        losses=losses(total.phases, holdups, peak_shares, main_delay) if parts.phase_ratio else (),
        seconds=sums.seconds,
        energy_joules=sums.joules or None,
        tokens_per_joule=tokens_per_joule,
        absent={name: reason.text for name, reason in absent.items()},
    )


def _without_mfu(rates: Rates, withheld: Withheld) -> Rates:
    return replace(rates, mfu_ratio=None, hfu_ratio=None) if withheld.mfu else rates


def _reasons(rates: Rates, no_rates: Reason | None, withheld: Withheld) -> dict[str, Reason]:
    reasons = {}
    if rates.mfu_ratio is None:
        no_flops = withheld.explain(NO_FLOPS) if rates.model_flops_per_second is None else None
        reasons["mfu_ratio"] = no_rates or no_flops or withheld.mfu or TOO_EARLY
    if rates.tokens_per_second is None:
        reasons["tokens_per_second"] = no_rates or NO_TOKENS
    return reasons


def _shares(
    sums: PeakShares, no_mfu: Reason | None, absent: dict[str, Reason]
) -> dict[Use, float] | None:
    """Return the breakdown of the peak. If there is none, put the reason into `absent`."""
    why_not = no_mfu or (UNTIMED if sums.untimed else None)
    by_use = None if why_not else shares(sums)
    if by_use is None:
        absent["peak_share_ratio"] = why_not or (ABOVE_PEAK if sums.capacity else TOO_EARLY)
    return by_use
