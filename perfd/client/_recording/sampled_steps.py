"""Divides a step that was timed coarsely, as the latest sampled steps were divided."""

from collections.abc import Callable
from typing import NamedTuple

from perfd.client._recording.phase_clock import PLACES

# A scope, which is "data" inside a wait for data, a phase, and its place. See `Phase`.
Key = tuple[str, str, str]
Seconds = dict[Key, float]

_KEPT_STEPS = 9
_OUTLIER_FACTOR = 2  # of the median time


class SampledSteps(NamedTuple):
    """The latest steps that were timed in full, each with its FLOPs, or 0."""

    steps: tuple[tuple[Seconds, float], ...] = ()

    def plus(self, seconds: Seconds, flops: float) -> "SampledSteps":
        return SampledSteps((*self.steps[1 - _KEPT_STEPS :], (seconds, flops)))

    def divide(self, seconds: Seconds, collecting: Seconds, flops: float, detail: int) -> Seconds:
        """Divide each part of a step that was timed as a whole. `collecting` is the host's `gc`.

        A part that took far longer than usual has had something unusual in it. So only its usual
        time is divided. The excess is garbage collection as far as the host had any. Beyond that,
        it is a wait if the part is a pass that has waits, and else the part's own. So in a step
        whose passes were not timed, an unusual wait for a peer counts as `rest`.
        """

        def part_of(key: Key) -> tuple[str, str]:
            return key[0], key[2 if detail == PLACES else 0]

        samples = [(_grouped(each, part_of), work) for each, work in self.steps]
        collected, divided = _grouped(collecting, part_of), Seconds()
        for part, timed in _grouped(seconds, part_of).items():
            (scope, place), taken = part, sum(timed.values())
            mix, usual = _usual([(by[part], work) for by, work in samples if part in by], flops)
            excess = taken - usual if taken > _OUTLIER_FACTOR * usual else 0
            whole = sum(mix.values())
            divided |= {key: (taken - excess) * each / whole for key, each in mix.items()}
            in_gc = min(sum(collected.get(part, {}).values()), excess) if place != "compile" else 0
            waits = detail == PLACES and (scope, "communication", place) in mix
            other = "communication" if waits else place
            for name, more in (("gc", in_gc), (other, excess - in_gc)):
                if more > 0:
                    divided[scope, name, place] = divided.get((scope, name, place), 0) + more
        return divided


def _grouped(
    seconds: Seconds, part_of: Callable[[Key], tuple[str, str]]
) -> dict[tuple[str, str], Seconds]:
    parts: dict[tuple[str, str], Seconds] = {}
    for key, taken in seconds.items():
        if taken > 0:
            parts.setdefault(part_of(key), {})[key] = taken
    return parts


def _usual(samples: list[tuple[Seconds, float]], flops: float) -> tuple[Seconds, float]:
    """Return the sum of a part's samples without the outliers, and its usual time for `flops`."""
    if not samples:
        return {}, 0
    timed = sorted((sum(each.values()), work) for each, work in samples)
    median, work = timed[(len(timed) - 1) // 2]

    def expected(flops: float) -> float:
        return median * max(flops / work, 1) if work else median

    mix: Seconds = {}
    for each, its_flops in samples:
        if sum(each.values()) <= _OUTLIER_FACTOR * expected(its_flops):
            for key, taken in each.items():
                mix[key] = mix.get(key, 0) + taken
    return mix, expected(flops)
