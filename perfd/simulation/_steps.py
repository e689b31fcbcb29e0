"""Plays one rank's step on a timeline, phase by phase."""

from collections.abc import Callable, Iterable
from functools import partial

from perfd.client._recording.recorder import Recorder
from perfd.simulation.timeline import Timeline


def play_step(timeline: Timeline, recorder: Recorder, phases: Iterable[tuple[str, float]]) -> None:
    """Begin the first phase now. `phases` are the names and the seconds, in their order."""
    ends: list[Callable[[], None]] = []

    def switch(name: str | None) -> None:
        if ends:
            ends.pop()()
        if name == "data":
            recorder.begin_pause(name)
            ends.append(partial(recorder.end_pause, name))
        elif name and (phase := recorder.phases.enter(name)):
            ends.append(partial(recorder.phases.leave, phase))

    elapsed = 0.0
    for name, seconds in phases:
        if seconds > 0:
            timeline.after(elapsed, partial(switch, name))
            elapsed += seconds
    timeline.after(elapsed, partial(switch, None))
