"""Times the `compute()` blocks, on the training thread.

On an accelerator the host only queues work. So a block is timed by two device events, which are
read on a later call, once the device has passed them.
"""

import threading
from collections import deque
from typing import Any

from perfd.client._environment.device import Device
from perfd.client._log import WarnOnce
from perfd.client._recording.device_copies import MAX_WAITING, is_capturing


class ComputeInterval:
    """The time inside `compute()` between two reports. Any thread may read it once it `is_done`."""

    def __init__(self, device: Device) -> None:
        self.seconds = 0.0
        self.is_complete = True  # False if a block could not be timed
        self.is_done = False
        self._device = device
        self._events: deque[tuple[Any, Any]] = deque()

    def timestamp(self, now: float) -> Any:
        """Return the host's time or a new device event. During graph capture, return None."""
        backend = self._device.backend
        if backend is None:
            return now
        if is_capturing(backend):
            return None
        event = backend.Event(enable_timing=True)
        event.record(backend.current_stream(self._device.indices[0]))
        return event

    def add_block(self, start: Any, end: Any) -> None:
        if start is None or end is None or len(self._events) >= MAX_WAITING:
            self.is_complete = False
        elif self._device.backend is None:
            self.seconds += end - start
        else:
            self._events.append((start, end))
            self.read_events()

    def read_events(self) -> bool:
        """Add the blocks that the device has finished. Return whether it has finished all."""
        while self._events and not is_capturing(self._device.backend):
            start, end = self._events[0]
            if not (end.query() and start.query()):
                break
            self._events.popleft()
            self.seconds += max(start.elapsed_time(end), 0) / 1e3
        return not self._events

    def give_up(self) -> None:
        self._events.clear()  # here, so that the sender's thread never frees a device event
        self.is_complete, self.is_done = False, True


class ComputeTimer:
    """Runs inside `compute()` and outside pauses: an evaluation's forward pass is not a step's."""

    def __init__(self, log: WarnOnce) -> None:
        self.device: Device | None = None  # known from the first report on
        self.is_in_use = False
        self.running_since: float | None = None
        self._log = log
        self._lock = threading.RLock()  # re-entrant: a signal handler may call the client
        self._open_blocks = self._open_pauses = 0
        self._has_run = False
        self._interval: ComputeInterval | None = None
        self._start: Any = None
        self._waiting: deque[ComputeInterval] = deque()

    def nest(self, now: float, *, blocks: int = 0, pauses: int = 0) -> None:
        """Note that a compute block or a pause begins (1) or ends (-1)."""
        with self._lock:
            self.is_in_use |= blocks > 0
            self._open_blocks += blocks
            self._open_pauses += pauses
            self._set_running(self._open_blocks > 0 and not self._open_pauses, now)

    def end_interval(self, now: float) -> ComputeInterval | None:
        """Return the interval that a report ends, or None if no block has been timed so far.

        In a burst of reports, the first has the time of all, and the others have empty intervals.
        """
        with self._lock:
            self._set_running(False, now)
            interval, self._interval = self._interval, None
            if self._has_run:
                interval = interval or ComputeInterval(Device())
                self._waiting.append(interval)
                self.collect()
            self.nest(now)  # a block that is still open goes on in the next interval
            return interval

    def collect(self) -> None:
        """Finish the intervals whose device events have completed."""
        with self._lock:
            while self._waiting:
                interval = self._waiting[0]
                try:
                    if interval.is_done:
                        self._waiting.popleft()
                    elif interval.read_events():
                        interval.is_done = True
                    elif len(self._waiting) > MAX_WAITING:
                        interval.give_up()
                    else:
                        return
                except Exception as error:  # such as a CUDA error that is about to end training
                    interval.give_up()
                    self._log.unexpected("compute()", error)

    def _set_running(self, is_wanted: bool, now: float) -> None:
        if self.device is None or is_wanted == (self.running_since is not None):
            return
        interval = self._interval = self._interval or ComputeInterval(self.device)
        self.running_since, self._has_run = now if is_wanted else None, True
        start, self._start = self._start, None
        try:
            if is_wanted:
                self._start = interval.timestamp(now)
            else:
                interval.add_block(start, interval.timestamp(now))
        except Exception as error:
            interval.is_complete = False
            self._log.unexpected("compute()", error)
