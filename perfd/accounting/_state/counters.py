"""Adds each snapshot's difference from the last to counters that belong to the daemon."""

from perfd.accounting._state.process import Process
from perfd.accounting._windows.phase_times import as_shown
from perfd.accounting._windows.window import WorkInterval
from perfd.accounting.views import Counters, RankCounters
from perfd.protocol import ACTIVITIES, PASSES, TimeSpent

_OFFSET_STEPS = 5


class CounterDeltas:
    """Remembers how much of one process's totals is in the counters."""

    def __init__(self) -> None:
        self._tokens = self._padding_tokens = self._samples = 0.0
        self._timed = WorkInterval()
        self._charged_ahead_seconds = 0.0  # of the interval that is still open
        self._baseline: TimeSpent | None = None
        self._counted = dict.fromkeys(ACTIVITIES, 0.0)  # since the baseline
        self._compute_seconds = self._data_seconds = 0.0
        self._phase_seconds: dict[str, float] | None = {}  # None until a baseline is known
        self._communication: tuple[float, float] | None = (0, 0)  # seconds, and steps that had any
        self._uncounted_waiting_seconds = 0.0  # never above 0

    @classmethod
    def from_baseline(cls, process: Process) -> "CounterDeltas":
        """Start from the process's present totals, because they may have been counted before."""
        deltas = cls()
        deltas.count_tokens(process, Counters())
        deltas._timed = process.all_timed
        deltas._charged_ahead_seconds = process.idle_seconds if process.is_halted else 0.0
        deltas._baseline = process.times
        deltas.count_rank(process, RankCounters())
        deltas._phase_seconds = deltas._communication = None
        return deltas

    def times_since_baseline(self, process: Process) -> TimeSpent | None:
        if self._baseline is None:
            return process.times
        return process.times and process.times.since(self._baseline)

    def count_time(self, times: TimeSpent, devices: int, counters: Counters) -> None:
        """Add the times since the baseline.

        If one has fallen, its counter waits until it is back.
        """
        if not counters.device_seconds:
            counters.device_seconds = dict.fromkeys(ACTIVITIES, 0.0)
        for activity, counted in self._counted.items():
            if (seconds := getattr(times, activity)) > counted:
                counters.device_seconds[activity] += (seconds - counted) * devices
                self._counted[activity] = seconds

    def count_rank(self, process: Process, counters: RankCounters) -> None:
        compute, phases = process.snapshot.compute, process.snapshot.phases
        passes = sum(phases.seconds.get(name, 0) for name in PASSES) if phases else 0
        if compute is not None or passes:
            new = max((compute.seconds if compute else passes) - self._compute_seconds, 0)
            counters.compute_seconds = (counters.compute_seconds or 0) + new
            self._compute_seconds += new
        if process.times is not None and process.times.data:
            new = max(process.times.data - self._data_seconds, 0)
            counters.data_seconds = (counters.data_seconds or 0) + new
            self._data_seconds += new

    def count_phases(self, process: Process, counters: Counters, of_rank: RankCounters) -> None:
        """Add the time by phase. If one has fallen, its counter waits until it is back."""
        shown = as_shown(process.phases.seconds)
        if (counted := self._phase_seconds) is None:
            counted = self._phase_seconds = process.phases.seconds | shown
        local, own = counters.phase_seconds, of_rank.phase_seconds
        for name, seconds in shown.items():
            new = max(seconds - counted.get(name, 0), 0)
            counted[name] = counted.get(name, 0) + new
            local[name] = local.get(name, 0) + new * process.devices
            own[name] = own.get(name, 0) + new
        if (bubble := process.phases.seconds.get("bubble")) is not None:
            new = max(bubble - counted.get("bubble", 0), 0)
            counted["bubble"] = counted.get("bubble", 0) + new
            counters.bubble_seconds = (counters.bubble_seconds or 0) + new * process.devices

    def count_waiting(self, process: Process, transfer: float | None, counters: Counters) -> None:
        """Add the communication beyond `transfer`, which is the least wait of a recent step."""
        now = process.phases.seconds.get("communication", 0), process.phases.waited_steps
        before, self._communication = self._communication, now
        if before is not None and transfer is not None:
            seconds = self._uncounted_waiting_seconds + now[0] - before[0]
            seconds -= transfer * (now[1] - before[1])
            counters.waiting_seconds += max(seconds, 0) * process.devices
            # A step that is quicker than usual offsets the next ones, but only for a few steps.
            self._uncounted_waiting_seconds = max(min(seconds, 0), -_OFFSET_STEPS * transfer)

    def count_tokens(self, process: Process, counters: Counters) -> None:
        total, shared_by = process.snapshot.total, process.snapshot.shared_by
        counters.tokens += (total.tokens - self._tokens) / shared_by
        counters.padding_tokens += (total.padding_tokens - self._padding_tokens) / shared_by
        counters.samples += (total.samples - self._samples) / shared_by
        self._tokens, self._padding_tokens = total.tokens, total.padding_tokens
        self._samples = total.samples

    def count_flops(self, process: Process, counters: Counters) -> float:
        """Advance FLOPs and capacity together. Return the rank's new model FLOPs."""
        if not (process.has_rate or process.has_ended or process.is_halted):
            return 0.0  # so far it may be a burst of reports, with work and no time
        new, self._timed = process.all_timed.since(self._timed), process.all_timed

        prepaid = min(self._charged_ahead_seconds, new.seconds)
        self._charged_ahead_seconds -= prepaid
        seconds = max(new.flops_seconds - prepaid, 0)
        # A hang closes no interval. Charge it as it goes, so that it reads 0 in the history.
        if process.is_halted and process.gives_flops and process.snapshot.timed is not None:
            behind = max(process.idle_seconds - self._charged_ahead_seconds, 0)
            self._charged_ahead_seconds += behind
            seconds += behind

        shared_by = process.snapshot.shared_by
        counters.timed_tokens += new.tokens / shared_by
        counters.timed_token_seconds += new.token_seconds * process.devices
        if (peak := process.peak_flops_per_second) is not None:
            counters.timed_capacity_flops += peak * new.flops_seconds
            counters.model_flops += new.flops / shared_by
            counters.padding_flops += new.padding_flops / shared_by
            counters.recompute_flops += new.recompute_flops / shared_by
            counters.capacity_flops += peak * seconds
        return new.flops / shared_by
