"""Takes the phases of a snapshot into its process, its attempt and the counters."""

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.phase_times import fading_seconds
from perfd.protocol import MAX_NAMED_PHASES, PHASES


class RunPhases:
    """Keeps a run's names of phases, which are bounded also if each rank has other ones."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._names = set(PHASES)

    def add(self, process: RankProcess) -> None:
        phases, work = process.snapshot.phases, process.timed
        if phases is None or not phases.seconds:
            return
        if work != process.phases.work:
            own = work.time_spent
            times = process.with_peers_pauses(lambda each: own if each is process else each.times)
            process.phases = process.phases.after(
                self._bounded(phases.seconds),
                work,
                phases.waited_steps,
                own.step - times.step,
                self._window_seconds,
            )
        steps, latest = phases.steps, process.latest_step_times
        if new := steps[steps.index(latest) + 1 :] if latest in steps else steps:
            process.latest_step_times = new[-1]
            step_seconds = work.working_seconds / max(work.steps, 1) or 1
            fading_steps = fading_seconds(self._window_seconds, work) / step_seconds
            process.peers.waits.add(new, process.peers.count, fading_steps)

    def _bounded(self, seconds: dict[str, float]) -> dict[str, float]:
        if seconds.keys() <= self._names:
            return seconds
        bounded: dict[str, float] = {}
        for name, part in seconds.items():
            if len(self._names) < len(PHASES) + MAX_NAMED_PHASES:
                self._names.add(name)
            known = name if name in self._names else "rest"
            bounded[known] = bounded.get(known, 0) + part
        return bounded
