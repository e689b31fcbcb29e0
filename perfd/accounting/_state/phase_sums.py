"""Holds a run's time by phase and by cause, as sums that each process adds to."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.phase_times import as_shown
from perfd.protocol import PASSES, TimeSpent

_OUTSIDE_STEPS = ("data", "eval", "checkpoint", "other", "stalled")


class PhaseCounts(NamedTuple):
    # Numbers of processes:
    timed: float = 0
    with_passes: float = 0
    without_passes: float = 0
    turned_off: float = 0
    unsplit: float = 0  # their waits cannot be divided into the transfer and waiting yet
    # Seconds, as a mean over the ranks:
    pass_seconds: float = 0
    outside_update_seconds: float = 0


class PhaseSums(NamedTuple):
    """Seconds since warm-up, as a mean over the ranks."""

    counts: PhaseCounts = PhaseCounts()
    phases: Mapping[str, float] = {}
    causes: Mapping[str, float] = {}  # of `unused`, so without the waits for data and the passes
    uses: Mapping[str, float] = {}  # the waits for data, the pauses and the stalls

    def negated(self) -> "PhaseSums":
        tables = ({name: -seconds for name, seconds in each.items()} for each in self[1:])
        return PhaseSums(PhaseCounts(*(-count for count in self.counts)), *tables)


def add_phase_sums(sums: Iterable[PhaseSums]) -> PhaseSums:
    counts, *tables = zip(PhaseSums(), *sums, strict=True)
    return PhaseSums(PhaseCounts(*map(sum, zip(*counts, strict=True))), *map(_added, tables))


def _added(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for table in tables:
        for name, seconds in table.items():
            total[name] = total.get(name, 0) + seconds
    return total


def phase_sums_of(process: RankProcess, times: TimeSpent) -> PhaseSums:
    if not process.has_rate:
        return PhaseSums()
    sent, mean = process.snapshot.phases, 1 / process.reporters
    uses = {name: getattr(times, name) * mean for name in _OUTSIDE_STEPS}
    if sent is None or not process.phases.seconds:  # a peer may still name a phase
        counts = PhaseCounts(without_passes=1, turned_off=process.snapshot.phases_off)
        rest = {"rest": times.step * mean}
        return PhaseSums(counts, {"data": uses["data"], **rest}, rest, uses)

    seconds, in_data = process.phases.seconds, sent.during_data_seconds
    causes = {n: max(s - in_data.get(n, 0), 0) for n, s in seconds.items() if n != "data"}
    passes = sum(causes.pop(name, 0) for name in PASSES)
    transfer, waited = process.peers.waits.transfer_seconds, causes.get("communication", 0)
    if transfer is not None and waited:
        if process.has_peers:
            causes["communication"] = min(transfer * process.phases.waited_steps, waited)
        causes["waiting"] = waited - causes["communication"]
    counts = PhaseCounts(
        timed=1,
        with_passes=passes > 0,
        without_passes=not passes,
        unsplit=transfer is None and waited > 0 and process.has_peers,
        pass_seconds=passes * mean,
        outside_update_seconds=sent.outside_update_seconds * mean,
    )
    phases, causes = (
        {n: s * mean for n, s in each.items()} for each in (as_shown(seconds), causes)
    )
    return PhaseSums(counts, phases, causes, uses)
