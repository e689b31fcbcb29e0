"""Finds out when the device reached each of the trainer's calls.

On an accelerator the host only queues work, so it may be seconds ahead. Each call therefore puts
an event into the device's queue. A later call reads the event, after the device has passed it.
So rates are at least one call behind. The step and the totals do not wait for events.

No event is recorded during graph capture, or on a thread that does not report. Such a report or
pause gets the host's time. Such a wait for data is left out, and so is that step's `compute()`.
If one process uses several devices, the events are on the one with the most memory in use.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._environment.device import Device
from perfd.client._log import WarnOnce
from perfd.client._recording.device_copies import MAX_WAITING, is_capturing

LONGEST_QUEUE_SECONDS = 5.0  # that a device is assumed to have in front of it
_MOST_WITH_PHASES = MAX_WAITING // 2  # events. The rest of the room is for reports and pauses


class Moment:
    """The time of one call. Any thread may read it."""

    __slots__ = ("at", "host_at", "is_exact", "is_on_a_device")

    def __init__(self, host_at: float, at: float | None, is_exact: bool = True) -> None:
        self.host_at = host_at
        self.at = at  # when the device got here. None until that is known
        self.is_exact = is_exact  # False if the host's time stands in for the device's
        self.is_on_a_device = at is None


class DeviceClock:
    """Gives each call its Moment. Only a thread that runs the step touches the device."""

    def __init__(self, clock: Callable[[], float], log: WarnOnce) -> None:
        self.device: Device | None = None  # known from the first report on
        self.thread: int | None = None
        self.stream: Any = None  # that of the latest report, where the step's work is queued
        self._clock = clock
        self._log = log
        self._has_failed = False
        self._lock = threading.RLock()  # re-entrant: a signal handler may call the client
        self._waiting: deque[tuple[Moment, Any]] = deque()  # each with its event
        self._previous: tuple[Any, float] | None = None  # the latest event read, and its time

    @property
    def is_on_its_thread(self) -> bool:
        return self.thread == threading.get_ident()

    def mark(self, now: float, *, is_a_report: bool = False) -> Moment:
        """Return the moment of a call that the host makes `now`."""
        device = self.device
        if device is None or (backend := device.backend) is None:
            return Moment(now, now)
        # A CUDA call during graph capture breaks the graph, also one from another thread.
        if self.is_on_its_thread and not self._has_failed:
            try:
                if not is_capturing(backend):
                    stream = backend.current_stream(device.indices[0])
                    if is_a_report:
                        self.stream = stream
                    moment = self._record(now, backend, stream)
                    self._read_events()
                    return moment
            except Exception as error:
                self._fail(error)
        return Moment(now, now, is_exact=False)

    def mark_phase(self, now: float) -> Moment:
        """Return the moment of a change of phase. The thread of a backward pass may call this."""
        try:
            backend = self.device and self.device.backend
            if not (self._has_failed or self.stream is None or is_capturing(backend)):
                if len(self._waiting) >= _MOST_WITH_PHASES:
                    self._read_events()
                if len(self._waiting) < _MOST_WITH_PHASES:
                    return self._record(now, backend, self.stream)
        except Exception as error:
            self._fail(error)
        return Moment(now, now, is_exact=False)

    def is_its_stream(self, stream: Any) -> bool:
        """Return whether this stream, or with None the current one, is the step's own."""
        if stream is None and self.device is not None:
            stream = self.device.backend.current_stream(self.device.indices[0])
        return bool(stream == self.stream)

    def _record(self, now: float, backend: Any, stream: Any) -> Moment:
        moment, event = Moment(now, None), backend.Event(enable_timing=True)
        event.record(stream)
        self._waiting.append((moment, event))
        return moment

    def collect(self) -> bool:
        """Read the events that the device has passed. Return whether it has passed all."""
        try:
            if self._waiting and self.device and not is_capturing(self.device.backend):
                self._read_events()
        except Exception as error:
            self._fail(error)
        return not self._waiting

    def close(self) -> None:
        """Free the events, so that the sender's thread never does. Their times stay unknown."""
        with self._lock:
            self.thread = self.stream = self._previous = None
            self._waiting.clear()

    def _read_events(self) -> None:
        with self._lock:
            while self._waiting:
                moment, event = first = self._waiting[0]
                if moment.at is not None:
                    if self._waiting and self._waiting[0] is first:  # a handler may have taken it
                        self._waiting.popleft()
                elif event.query():
                    at = self._time_of(event, moment.host_at)
                    self._previous, moment.at = (event, at), at
                elif len(self._waiting) > MAX_WAITING:
                    moment.is_exact, moment.at = False, moment.host_at
                else:
                    return

    def _time_of(self, event: Any, host_at: float) -> float:
        """Return the time of a passed event, on the host's clock.

        Events give only differences. The first one gets the host's time, which is too early if the
        device had a queue. All later times keep that offset, so every duration is right. The two
        bounds matter only when the clocks drift apart, over days.
        """
        if self._previous is None:
            return host_at
        earlier, earlier_at = self._previous
        at: float = earlier_at + earlier.elapsed_time(event) / 1e3
        return min(max(at, host_at - LONGEST_QUEUE_SECONDS), self._clock())

    def _fail(self, error: Exception) -> None:
        """Use the host's times from now on. After a CUDA error, training is about to end anyway."""
        reraise_interrupt(error)
        with self._lock:
            self._has_failed = True
            for moment, _ in list(self._waiting):
                if moment.at is None:
                    moment.is_exact, moment.at = False, moment.host_at
            self._waiting.clear()
        self._log.unexpected("timing with the device's events", error)
