"""Notices when a rate falls below its own earlier level, at once or little by little.

A block is a fifth of --window, or one step if that is longer. The earlier level is the upper
quartile of the levels so far. It needs 16 blocks, which is about 100 s by default. A drop clears
when it is less than half of the threshold. A restarted daemon forgets the earlier level.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

BLOCKS_PER_WINDOW = 5
_GROUP = 8  # blocks behind one level
_GROUPS_KEPT = 4
_MOST_LEVELS = 64
_STANDARD_ERRORS = 5
_LOW_BLOCKS = 4  # in a row, after which the level has been low
_OUTLIER = math.log(2)
_ACCEPT_AFTER_SECONDS = 24 * 3600  # a lower level that lasts this long is the usual one


class RateDrop(NamedTuple):
    earlier: float
    now: float
    is_sudden: bool

    @property
    def ratio(self) -> float:
        return self.now / self.earlier


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[round(share * (len(values) - 1))]


def _level(logs: Sequence[float]) -> float:
    """Return the mean of the faster half of the blocks, without the very fastest.

    Unmarked saves and evaluations only make blocks slower, and a burst of reports makes one faster.
    """
    kept = sorted(logs)[len(logs) // 2 : len(logs) - len(logs) // 8]
    return sum(kept) / len(kept)


def _noise(logs: Sequence[float]) -> float:
    """Estimate the noise from changes between blocks, where a new level shows only once."""
    floor = _quantile(logs, 0.75) - _OUTLIER
    changes = [abs(b - a) for a, b in pairwise(log for log in logs if log >= floor)]
    return _quantile(changes, 0.65) / 1.32  # which is the standard deviation, if they are normal


class SlowdownDetector:
    """Compares a rate with its own past, in constant memory."""

    def __init__(self, least_drop: float) -> None:
        self._drop: RateDrop | None = None
        self._error: Exception | None = None
        self._least = -math.log(1 - least_drop)
        self._logs: deque[float] = deque(maxlen=_GROUPS_KEPT * _GROUP)
        self._unfiled = 0  # blocks that are in no level yet
        self._levels: list[float] = []
        self._pending: list[float] = []
        self._groups_per_level = 1
        self._low_blocks = 0
        self._fallen_seconds = 0.0

    @property
    def drop(self) -> RateDrop | None:
        """The drop that holds now, if any. Raises if the latest `add` failed."""
        if self._error is not None:
            raise RuntimeError("the latest block could not be added") from self._error
        return self._drop

    @property
    def has_dropped(self) -> bool:
        return self._drop is not None

    def add(self, amount: float, seconds: float) -> None:
        """Add one block. An error is kept for `drop`, so that it cannot cost a snapshot."""
        self._error = None
        try:
            self._add(amount, seconds)
        except Exception as error:
            self._error = error

    def _add(self, amount: float, seconds: float) -> None:
        if amount <= 0 or seconds <= 0:
            return
        self._logs.append(math.log(amount) - math.log(seconds))
        logs = list(self._logs)
        # While it is down, its earlier level stays as it was.
        self._unfiled = 0 if self._drop else self._unfiled + 1
        if self._unfiled == 2 * _GROUP:
            self._file(_level(logs[-2 * _GROUP : -_GROUP]))
            self._unfiled = _GROUP
        drop = self._judge(logs) if self._levels else None
        self._low_blocks = self._low_blocks + 1 if drop else 0
        self._drop = drop if self._low_blocks >= _LOW_BLOCKS else None
        self._fallen_seconds = self._fallen_seconds + seconds if self._drop else 0
        if self._fallen_seconds > _ACCEPT_AFTER_SECONDS:
            self._drop, self._levels, self._pending, self._groups_per_level = None, [], [], 1

    def _file(self, level: float) -> None:
        self._pending.append(level)
        if len(self._pending) == self._groups_per_level:
            self._levels.append(_quantile(self._pending, 0.5))
            self._pending = []
        if len(self._levels) == _MOST_LEVELS:
            pairs = zip(self._levels[::2], self._levels[1::2], strict=True)
            self._levels = [(a + b) / 2 for a, b in pairs]
            self._groups_per_level *= 2

    def _judge(self, logs: list[float]) -> RateDrop | None:
        usual, latest = _quantile(self._levels, 0.75), _level(logs[-_GROUP:])
        if self._drop is not None:
            has_recovered = usual - latest < self._least / 2
            return None if has_recovered else self._drop._replace(now=math.exp(latest))
        if usual - latest < self._least:
            return None
        noise = _noise(logs)
        if len(self._levels) >= _GROUP:  # batches of a few sizes make levels jump by more
            noise = max(noise, _noise(self._levels) * math.sqrt(_GROUP / 2))
        behind_usual = _GROUP * max(len(self._levels) * self._groups_per_level / 4, 1)
        for blocks in (logs[-_GROUP:], logs[-3 * _GROUP :]):
            error = noise * math.sqrt(1.2 / len(blocks) + 1.2 / behind_usual)
            if usual - _level(blocks) >= max(self._least, _STANDARD_ERRORS * error):
                before = _level(logs[: -len(blocks)][-_GROUP:] or [usual])
                is_sudden = usual - before < (usual - latest) / 3
                return RateDrop(math.exp(usual), math.exp(latest), is_sudden)
        return None
