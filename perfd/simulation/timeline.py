"""The simulation's clock, which jumps from one event to the next."""

import heapq
import itertools
from collections.abc import Callable

Action = Callable[[], object]


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0  # seconds since the script began
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now

    @property
    def next_at(self) -> float:
        return self._events[0][0]

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def every(self, seconds: float, action: Callable[[], bool]) -> None:
        """Act now, and again for as long as the action returns True."""
        if action():
            self.after(seconds, lambda: self.every(seconds, action))

    def run_until(self, moment: float) -> None:
        while self._events and self.next_at <= moment:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = moment
