"""Takes the trainer's calls, and makes snapshots of them."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd._labels import merged
from perfd.calibration import Measurement
from perfd.client._environment.device import Device, allocator_bytes
from perfd.client._environment.identity import Identity
from perfd.client._log import WarnOnce
from perfd.client._options import Options, clean_text
from perfd.client._recording.aggregate import Aggregate
from perfd.client._recording.checkpoint import SavedState
from perfd.client._recording.counts import FLOPS, STEP, TOKENS, CountReader, to_number
from perfd.client._recording.device_clock import DeviceClock, Moment
from perfd.client._recording.device_watch import DeviceWatch, ReadAllocator
from perfd.client._recording.events import EventQueue
from perfd.client._recording.named_phases import NamedPhases
from perfd.client._recording.open_blocks import OpenBlock, activity_of
from perfd.client._recording.phase_clock import Marks, PhaseClock
from perfd.client._recording.resume import ProcessTotals, ResumeTracker
from perfd.client._recording.stages import for_snapshot
from perfd.protocol import (
    PASSES,
    PAUSE_LIMIT_SECONDS,
    Block,
    FlopsSource,
    Memory,
    Parallelism,
    Snapshot,
    Status,
)


class Recorder:
    """Records one process's run.

    A call on the training thread reads the clock, handles whatever is on the device, and queues
    one event. `snapshot` folds the events into totals. It never touches the device, so any thread
    may call it, also while the trainer hangs.
    """

    def __init__(
        self,
        options: Options,
        identity: Identity,
        find_device: Callable[[], Device],
        clock: Callable[[], float],
        measurement: Measurement | None = None,
        *,
        process_age_seconds: float = 0.0,
        unix_clock: Callable[[], float] = time.time,
        resident_bytes: Callable[[], float | None] = lambda: None,
        allocator_bytes: ReadAllocator = allocator_bytes,
        find_labels: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self.identity = identity  # may be replaced until the first report
        self.log = log = WarnOnce(options.strict)
        self.resume = ResumeTracker(options, unix_clock)
        self.watch = DeviceWatch(find_device, allocator_bytes, measurement, options.interval, log)
        self._options = options
        self._clock = clock
        self._resident_bytes = resident_bytes
        self._find_labels = find_labels
        self._labels: dict[str, str] | None = None
        self.attention = options.attention
        self.flops_source: FlopsSource = "reported"
        self.why_uncounted: str | None = None
        self.parallelism: Parallelism | None = None
        self.is_automatic = self.is_provisional = False
        self.joining_since: float | None = None
        self.thread = threading.get_ident()  # likely the one that will report
        self.takes_over: str | None = None

        self._client_id = os.urandom(12).hex()  # not `random`: trainers seed it alike
        self._sequence = itertools.count()
        self._started_at = now = clock()
        self._counts = CountReader(log)
        self.device_clock = DeviceClock(clock, log)
        self.phases = PhaseClock(clock, self.device_clock, self._add_marks, is_on=options.phases)
        self.named_phases = NamedPhases(self.phases, log)
        self._events = EventQueue(Aggregate(options, now - process_age_seconds, now))

    @property
    def dropped_counts(self) -> int:
        return self._counts.dropped

    def report(self, values: Sequence[Any]) -> None:
        """Record one report. `values` are the caller's own, in the order of counts.NAMES."""
        now, device_clock = self._clock(), self.device_clock
        if now >= self.watch.due_at or device_clock.device is None:
            self._note_convention(values)
            device_clock.device = self.watch.update(now)
        device_clock.thread = threading.get_ident()
        counts = self._counts.read(values)
        moment, marks = device_clock.mark(now, is_a_report=True), self.phases.take(now)
        self._events.append((Aggregate.on_report, moment, counts, marks))
        self.phases.on_report(now, counts[STEP])

    def begin(self, block: OpenBlock) -> None:
        moment, marks = self._mark()
        self._events.append((Aggregate.on_begin, moment, block, marks))

    def end(self, block: OpenBlock) -> None:
        moment, marks = self._mark()
        self._events.append((Aggregate.on_end, moment, block, marks))

    def begin_pause(self, name: object = "other") -> None:
        self.begin((activity_of(name), None))

    def end_pause(self, name: object = "other") -> None:
        self.end((activity_of(name), None))

    def begin_compute(self) -> None:
        self.begin(("compute", None))

    def end_compute(self) -> None:
        self.end(("compute", None))

    def progress(self, stage: Any, done: Any, total: Any = None) -> None:
        try:
            if not isinstance(stage, str) or not stage:
                raise ValueError('the stage must be a name, such as "tokenize"')
            counts = to_number(TOKENS, done), None if total is None else to_number(TOKENS, total)
        except Exception as error:
            reraise_interrupt(error)
            self.log.bad_input("progress", f"dropped a call to progress(): {error}")
            return
        self._events.append((Aggregate.on_progress, self._clock(), clean_text(stage), *counts))

    def follow_limits(
        self,
        stall_after_seconds: float,
        start_limit_seconds: float,
        pause_limit_seconds: float = PAUSE_LIMIT_SECONDS,
    ) -> None:
        """Use the daemon's limits, so that both ends call the same gaps stalls."""
        self.phases.pause_limit = pause_limit_seconds
        self._events.append((Aggregate.on_limits, stall_after_seconds, start_limit_seconds))

    def collect(self, *, give_up: bool = False) -> bool:
        """Read what the device has finished, on a training thread. Return whether that is all.

        With `give_up`, the run is over. Steps that the device has not reached stay out of rates.
        """
        has_times = self.device_clock.collect()
        has_counts = self._counts.collect(give_up=give_up)
        if give_up:
            self.device_clock.close()
        return has_counts and has_times

    def save(self, identity: Identity) -> SavedState:
        if self.device_clock.is_on_its_thread:
            self.collect()
        return self.resume.save(self._totals(), identity)

    def load(self, state: SavedState) -> None:
        self._events.append((Aggregate.on_state_load, *self._mark()))
        self.resume.load(state, self._totals())

    def inherit(self, earlier: "Recorder") -> None:
        """Take over the stages and the loaded state of a recorder that never reported."""
        for name, stage in earlier._events.fold().stages.items():
            for at, done in ((stage.began_at, stage.first_done), (stage.updated_at, stage.done)):
                self._events.append((Aggregate.on_progress, at, name, done, stage.total))
        self.resume.has_lost_a_state = earlier.resume.has_lost_a_state
        if earlier.resume.resumed is not None:
            self.load(earlier.resume.resumed.state)

    def take_id_of(self, earlier: "Recorder") -> None:
        self._client_id, self._sequence = earlier._client_id, earlier._sequence

    def snapshot(
        self, status: Status = "running", *, pid: int | None = None, gives_stacks: bool = False
    ) -> Snapshot:
        if self._labels is None:
            labels = merged(self._options.labels, self._find_labels())
            self._labels = {key: value for key, value in labels.items() if value}
        self.watch.notice_changes()
        joining_since = self.joining_since
        # Read in the reverse order of writing. Then a snapshot that has work also has the device
        # and the final identity, and no time in it lies after `now`.
        resumed, folded = self.resume.resumed, self._events.fold()
        inside, inside_since = self._inside(folded)
        device, measured, identity = self.watch.device, self.watch.measurement, self.identity
        now, options, is_final = self._clock(), self._options, status != "running"
        counted, work = folded.counted_work(), folded.timed_work(is_final=is_final)
        long_phases = self.phases.long_time(now)
        long_seconds = long_phases.seconds if long_phases else 0
        totals = folded.totals(counted, now, long_seconds, self.dropped_counts, is_final=is_final)
        given_peak = None if isinstance(options.peak_tflops, str) else options.peak_tflops
        self._warn_of(folded)

        def since(moment: float | None) -> float | None:
            return None if moment is None else now - moment

        return Snapshot(
            run=identity.run,
            client_id=self._client_id,
            sequence=next(self._sequence),
            age_seconds=now - self._started_at,
            interval_seconds=options.interval,
            status=status,
            rank=identity.rank_info.rank,
            world_size=identity.rank_info.world_size,
            local_world_size=identity.rank_info.local_world_size,
            host=identity.host,
            pid=pid,
            boot_id=identity.boot_id,
            launch_id=identity.launch_id,
            tag=options.tag,
            simulated=options.simulated,
            labels=self._labels or None,
            scope=options.scope,
            shared_by=options.shared_by,
            parallelism=self.parallelism,
            devices=options.devices,
            device_name=options.device_name or device.name,
            device_uuids=device.uuids,
            device_units=device.units,
            precision=measured.precision if measured else options.precision,
            peak_tflops=measured.tflops if measured else given_peak,
            peak_measured=measured is not None,
            attention=self.attention,
            flops_source=self.flops_source if counted.total.flops else None,
            why_uncounted=self.why_uncounted,
            automatic=self.is_automatic,
            provisional=self.is_provisional,
            joining_seconds=since(joining_since),
            takes_over=self.takes_over,
            unreadable_variables=options.unreadable,
            total_steps=options.total_steps,
            step=totals.step,
            seconds_since_report=since(folded.reported_at),
            usual_gap_seconds=counted.usual_gap if work.warmup_end else None,
            pause_seconds=since(folded.blocks.paused_at),
            seconds_since_pause=since(folded.blocks.resumed_at),
            dropped_counts=self.dropped_counts + folded.failed_events,
            flops_incomplete=counted.flops_incomplete,
            total=counted.total,
            timed=work.timed,
            late_warmup=work.late_warmup,
            last_step=work.last_step,
            spent=totals.spent,
            inside=inside,
            inside_seconds=since(inside_since) or 0,
            compute=folded.timeline.compute.total,
            phases=folded.timeline.phases_in(work) if options.phases else None,
            phases_off=not options.phases,
            long_phases=long_phases,
            memory=Memory(resident=self._resident_bytes(), **self.watch.allocator_bytes),
            stages=for_snapshot(folded.stages, now),
            restarts=self.resume.restarts(identity),
            start_step=self.resume.start_step(totals),
            resumed=resumed and self.resume.join(resumed, totals, identity),
            gives_stacks=gives_stacks,
        )

    def _mark(self) -> tuple[Moment, Marks | None]:
        """Return this call's moment, and the changes of phase that came before it."""
        if not self.device_clock.is_on_its_thread:
            return self.device_clock.mark(self._clock()), None
        self._counts.collect()  # later calls wait behind counts in flight
        now = self._clock()
        return self.device_clock.mark(now), self.phases.take(now)

    def _add_marks(self, moment: Moment) -> None:
        self._events.append((Aggregate.on_marks, moment, self.phases.take(moment.host_at)))
        self._events.fold()  # one such event is as large as a queue of others

    def _totals(self) -> ProcessTotals:
        folded, now = self._events.fold(), self._clock()
        long_seconds = self.phases.long_seconds(now)
        return folded.totals(folded.counted_work(), now, long_seconds, self.dropped_counts)

    def _note_convention(self, values: Sequence[Any]) -> None:
        """Take the attention convention that the integers of perfd.flops carry in their class."""
        found = getattr(type(values[FLOPS]), "attention", None) if len(values) > FLOPS else None
        given = self._options.attention
        if not isinstance(found, str) or given not in (None, "causal", "full"):
            return  # a label of the user's own contradicts nothing
        self.attention = found
        if given not in (None, found):
            self.log.warn(
                "attention",
                f"attention is set to {given!r}, but the FLOPs come from a {found!r} model of "
                f"perfd.flops. The run is labelled {found!r}. To change the counts, pass "
                "attention to from_config()",
            )

    def _warn_of(self, folded: Aggregate) -> None:
        if name := folded.timeline.totals_detector.suspect:
            self.log.warn(
                "totals",
                f"{name} has risen with every report. If you pass running totals instead of the "
                "work since the previous call, use init(cumulative=True). If the batch size or the "
                "sequence length is ramping up, that is harmless: change nothing",
            )
        if folded.failed_events:
            problem = f"some calls were lost because of a bug in perfd: {folded.last_failure}"
            self.log.warn("fold", f"{problem}. Training goes on, and the totals are estimates")

    def _inside(self, folded: Aggregate) -> tuple[Block | None, float | None]:
        """Return the kind of block that the host is in, and since when."""
        inside, since = folded.blocks.inside, max(folded.blocks.since, folded.reported_at or 0)
        if inside == "data":
            return "data", since
        # On an accelerator, the host's position says nothing about the device's.
        is_on_the_host = folded.reported_at is not None and self.watch.device.backend is None
        if inside is None and self.phases.open.name in PASSES:
            inside, since = "compute", self.phases.since
        return ("compute", since) if inside == "compute" and is_on_the_host else (None, None)
