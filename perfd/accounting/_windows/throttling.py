"""Tracks whether a fault slows a rank's GPU. A power cap is normal under load, and is no fault."""

from collections import deque
from collections.abc import Collection

from perfd.accounting._kinds import THROTTLED

FAULTS = {
    "sw_thermal": "thermally throttled",
    "hw_thermal": "thermally throttled",
    "hw_power_brake": "throttled by its power brake",
    "hw_slowdown": "throttled by its hardware",  # also set with either of the two above
}
_FEWEST_SAMPLES = 3


class Throttling:
    """Keeps the GPU's throttle reason at each of a rank's snapshots in the latest window."""

    def __init__(self, window_seconds: float, interval_seconds: float) -> None:
        count = min(max(round(window_seconds / interval_seconds), _FEWEST_SAMPLES), 1000)
        self._samples: deque[str | None] = deque(maxlen=count)
        self._held = 0

    def add(self, reasons: Collection[str]) -> None:
        samples = self._samples
        if len(samples) == samples.maxlen:
            self._held -= samples[0] is not None
        samples.append(next((words for name, words in FAULTS.items() if name in reasons), None))
        self._held += samples[-1] is not None

    @property
    def samples(self) -> tuple[str | None, ...]:
        return tuple(self._samples)

    def restore(self, samples: tuple[str | None, ...]) -> None:
        self._samples = deque(samples, maxlen=len(samples) or 1)
        self._held = sum(each is not None for each in samples)

    @property
    def share(self) -> float:
        return self._held / len(self._samples) if self._samples else 0

    @property
    def words(self) -> str | None:
        """A phrase for how the GPU is throttled, or None if it is not."""
        if self._held < _FEWEST_SAMPLES or self.share < THROTTLED.threshold:
            return None
        return next(words for words in reversed(self._samples) if words)
