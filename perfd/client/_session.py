"""Runs one client: its recorder and its sender, from the start to the end of a run."""

import copy
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.calibration import Measurement
from perfd.client._blocks import End, Loader, TimedBlock, timed
from perfd.client._environment.device import Device, find_device
from perfd.client._environment.identity import Identity, identify, run_counter
from perfd.client._environment.launchers import RankInfo, has_process_group, in_worker_process
from perfd.client._environment.owner import find_labels
from perfd.client._environment.peak import measure_peak
from perfd.client._environment.process import age_seconds, resident_bytes
from perfd.client._evidence.failures import describe
from perfd.client._lifecycle import FLUSH_SECONDS, flush, flush_at_exit, reset_on_fork, status_after
from perfd.client._options import Options, clean_text
from perfd.client._recording.checkpoint import StateError, parse_state
from perfd.client._recording.counts import in_order
from perfd.client._recording.device_copies import DeviceCounts
from perfd.client._recording.device_watch import ReadAllocator
from perfd.client._recording.open_blocks import BlockHandle, BlockKind, activity_of
from perfd.client._recording.recorder import Recorder
from perfd.client._sender import Sender
from perfd.protocol import COUNT_VARIABLES, PASSES, FlopsSource, Parallelism, Status

__all__ = ["DeviceCounts", "End", "Session", "timed"]

_NO_STATE = (
    "Training goes on, but the totals leave out the work before the checkpoint, and there is no "
    "goodput"
)
# What a forked child inherited. Freeing its CUDA events there would abort the child.
_inherited: list[object] = []


class Session:
    """Reports one run. `Client`, the functions of `perfd.client` and the integrations all use it.

    No method raises an error of its own, unless PERFD_STRICT is set.
    """

    has_own_client = False  # whether the script has made a `Client`
    reporting: "Session | None" = None  # the first of those that report. It gets the phases
    provisional: "Session | None" = None  # it reports that the process is there, until another does
    # Of the exception in whose `except` block the script trains. A reference would keep tensors.
    _handled_id = id(None)
    _lock: threading.RLock
    _ordinal: int | None

    def __init__(self, options: Options) -> None:
        self.options = options
        self.owned_by_callback = False  # if so, only `report_for_callback` counts
        # If set, the script's own report() goes to the session that this returns.
        self.give_way: Callable[[], Session] | None = None
        self.counted_run: str | None = None  # the run that the probe has counted in this process
        self.has_ended = self._group_is_parents = False
        self._final_status: Status | None = None
        self._start_afresh(None)
        reset_on_fork(self)

    def start(self, earlier: "Session | None" = None) -> None:
        """Measure the peak if asked to, end the earlier session, and tell the daemon of the run."""
        with self.log.guard("init()"):
            try:
                if self.options.peak_tflops == "measure" and not self.options.disabled:
                    with self.log.guard("measuring the peak"):
                        self._start_afresh(measure_peak(self.options))  # its time is in no rate
                if earlier is not None:
                    self.counted_run = earlier.counted_run
                    self._take_over(earlier)
            finally:
                if earlier is not None:
                    earlier.end("exited", deadline=0.0)
            # A spawned DataLoader worker runs a module-level init() again, and is no rank.
            if not self.options.disabled and not in_worker_process():
                self._announce()

    def start_provisionally(self, group: tuple[int, int] | None) -> None:
        """Report that this process is there. `group` is its rank and world size, if known."""
        identity = identify(self.options.run, os.environ, run_counter.unnamed_runs + 1, group)
        if self._may_report(identity):
            self.recorder.identity, self.recorder.is_provisional = identity, True
            self._send_now()
            Session.provisional = self

    @staticmethod
    def note_joining(is_inside: bool) -> None:
        """Say whether this process is inside `init_process_group`."""
        if session := Session.provisional:
            session.recorder.joining_since = time.monotonic() if is_inside else None

    @staticmethod
    def withdraw_provisional() -> None:
        earlier, Session.provisional = Session.provisional, None
        if earlier is not None:
            earlier.end("exited", deadline=0.0)

    @property
    def rank(self) -> int:
        return self._identity().rank_info.rank

    def report(self, values: Sequence[Any], *, from_callback: bool = False) -> None:
        """Record one report. `values` are the arguments of `perfd.client.report`, in order."""
        if self.give_way and not from_callback:
            with self.log.guard("report()"):
                self.give_way().report(values)
        elif self.owned_by_callback and not from_callback:
            self.log.warn(
                "counted twice",
                "report() is ignored while a callback counts this trainer. To count the work "
                "yourself, remove PerfdCallback, or use `perfd run --no-attach`",
            )
        elif self.is_recording:
            self.recorder.report(values)
            self._handled_id = id(sys.exc_info()[1])
            if self._sender is None or not self._sender.has_started:  # the first try has failed
                with self.log.guard("report()"), self._lock:
                    self._send_now()
        elif not self._is_muted:
            self._record_the_first(values)
        if self.options.strict:
            self._raise_senders_error()

    def report_for_callback(self, step: int, counts: Mapping[str, Any] | DeviceCounts) -> None:
        """Record a callback's report. If it lacks tokens or FLOPs, the callback has said why."""
        values = [counts] if isinstance(counts, DeviceCounts) else in_order(counts)
        self.report((step, *values), from_callback=True)

    def label_flops(self, source: FlopsSource) -> None:
        """Say where a callback's FLOPs come from. torch's counter charges attention in full."""
        self.recorder.flops_source = source
        if source == "counted":
            self.recorder.attention = "full"

    def describe_parallelism(self, **fields: Any) -> None:
        """Set some fields of the snapshots' `parallelism`, and keep the others."""
        self.recorder.parallelism = replace(self.recorder.parallelism or Parallelism(), **fields)

    def explain(self, why_uncounted: str) -> None:
        """Give the daemon the reason for a callback's missing counts."""
        self.recorder.why_uncounted = clean_text(why_uncounted)

    def replace_automatic(self, earlier: "Session") -> None:
        """Take the name, the peak and the loaded state of a session whose counts are withdrawn."""
        self._start_afresh(earlier._measurement)
        self._ordinal, self.counted_run = earlier._ordinal, earlier.counted_run
        self.recorder.inherit(earlier.recorder)
        earlier.end("exited", deadline=0.0)

    def begin_pause(self, name: str) -> End:
        end = self._begin(activity := activity_of(name))
        if activity != "data" and self._sender is not None:
            self._sender.announce_pause()
        return end

    def begin_compute(self) -> End:
        end, clock = self._begin("compute"), self.recorder.phases
        is_timed = clock.times_collections and self.recorder.device_clock.is_on_its_thread
        if not is_timed or clock.open.name in PASSES:
            return end
        # The probe times this run, and the script says that this is the model's work too.
        end_forward = self.recorder.named_phases.begin("forward")

        def end_both() -> None:
            end_forward()
            end()

        return end_both

    def begin_phase(self, name: object) -> End:
        if isinstance(name, str) and name == "data":
            return self.begin_pause(name)
        thread = self.recorder.device_clock.thread
        if self._is_muted or self.has_ended:
            return lambda: None
        if thread not in (None, threading.get_ident()):
            self.log.warn("phase thread", "phase() is timed only on the thread that calls report()")
            return lambda: None
        return self.recorder.named_phases.begin(name)

    def pause(self, name: str) -> TimedBlock:
        return TimedBlock(lambda: self.begin_pause(name))

    def phase(self, name: str) -> TimedBlock:
        return TimedBlock(lambda: self.begin_phase(name))

    def timed(self, loader: Loader) -> Loader:
        return timed(loader, lambda: self.begin_pause("data"))  # deepcopy leaves a lambda alone

    def progress(self, stage: str, done: Any, total: Any = None) -> None:
        if not (self._is_muted or self.has_ended):
            self.recorder.progress(stage, done, total)
            if self._sender is None and self._may_announce:
                self._announce_stage()

    def state_dict(self) -> dict[str, Any]:
        with self.log.guard("state_dict()"):
            identity = self._identity()
            is_doubtful = any(name in COUNT_VARIABLES for name in self.options.unreadable)
            is_counted = self._may_report(identity) and not (self.options.disabled or is_doubtful)
            return replace(self.recorder.save(identity), counted=is_counted).as_dict()
        return {}

    def load_state_dict(self, state: object) -> None:
        if state is None or self._is_muted:
            return
        with self.log.guard("load_state_dict()"):
            try:
                self.recorder.load(parse_state(state))
            except StateError as error:
                self.recorder.resume.has_lost_a_state = True
                if self._may_report(self._identity()):
                    problem = f"load_state_dict() ignored a state that {error}"
                    self.log.bad_input("state", f"{problem}. {_NO_STATE}")

    def resume_without_state(self, problem: str) -> None:
        """Note that training resumed from a checkpoint without a state. Rank 0 logs `problem`."""
        self.recorder.resume.has_lost_a_state = True
        if self.rank == 0:
            self.log.warn("state", f"{problem}. {_NO_STATE}")

    def use_device(self, read_allocator: ReadAllocator, backend: Any) -> None:
        """Use a framework other than torch. `backend` has events like torch.cuda's, or is None."""
        self.recorder.watch.read_allocator, self.recorder.watch.backend = read_allocator, backend

    def stats(self) -> dict[str, Any]:
        reply = self._sender.reply if self._sender else None
        if reply is None:
            return {}
        received_at, figures = reply
        return {
            **copy.deepcopy(figures),
            "age_seconds": time.monotonic() - received_at,
            "dropped_counts": self.recorder.dropped_counts,
        }

    def finish(self) -> None:
        with self.log.guard("finish()"):
            if self._final_status is None:
                flush([self], "finished")
                self._raise_senders_error()

    def end(self, status: Status, deadline: float, *, may_change: bool = False) -> None:
        """Stop recording, and have the sender post the last snapshot.

        With `may_change`, a later call may still give another status, such as at the exit.
        """
        with self._lock:
            status = self._final_status or status
            self.has_ended, self.is_recording = True, False
            self._final_status = None if may_change else status
        self._stop_phases()
        if self._sender is None:
            return
        try:
            # The device gets half of the time, and the last snapshot the rest.
            while time.monotonic() < deadline - FLUSH_SECONDS / 2 and not self.recorder.collect():
                time.sleep(0.001)
            self.recorder.collect(give_up=True)
        except Exception as error:  # only under PERFD_STRICT
            reraise_interrupt(error)
            self.log.warn("collect", f"the counts in the last reports' tensors are lost: {error!r}")
        finally:
            self._sender.send_now(status, may_change=may_change)

    def leave(self, error: BaseException) -> None:
        """End the run at once, because an exception is leaving the training loop.

        The script may catch it and live on, so the end of the process has the last word.
        """
        self.owned_by_callback = False
        if (status := status_after(error)) == "failed":
            self.note_failure(error)
        self.end(status, deadline=0.0, may_change=True)

    def note_failure(self, error: BaseException | None) -> None:
        """Have the sender post the exception that is ending the run. The first one counts."""
        if (sender := self._sender) is None or sender.evidence.failure or self._final_status:
            return
        try:
            failure = describe(error, with_text=self.options.evidence, handled_id=self._handled_id)
            if failure.out_of_memory:
                self.recorder.watch.update(time.monotonic())
        except Exception as problem:  # not even PERFD_STRICT may replace the trainer's exception
            reraise_interrupt(problem)
            self.log.warn("failure", f"the exception cannot be described: {problem!r}")
            return
        sender.evidence.failure = failure
        if not self.has_ended:  # otherwise it goes with the last status
            sender.send_now()

    def wait_until_sent(self, deadline: float) -> bool:
        return self._sender is None or self._sender.wait(deadline - time.monotonic())

    def reset_after_fork(self) -> None:
        """Keep the options in a forked child, and none of the parent's work, locks or thread."""
        _inherited.append((self.recorder, self._sender))
        self._stop_phases()
        if self._sender is not None:
            self._sender.close_in_a_child()
        self.options = self.options.with_warmup()
        self._group_is_parents = has_process_group()
        self.give_way = self.counted_run = Session.provisional = None
        self._start_afresh(self._measurement)

    def _stop_phases(self) -> None:
        self.recorder.phases.close()
        if Session.reporting is self:
            Session.reporting = None

    def _start_afresh(self, measurement: Measurement | None) -> None:
        self.recorder = Recorder(
            self.options,
            Identity("", RankInfo()),
            self._find_device,
            time.monotonic,
            measurement,
            # A process's start-up belongs to its first run.
            process_age_seconds=0.0 if run_counter.has_reported else age_seconds(),
            resident_bytes=resident_bytes,
            find_labels=lambda: find_labels(os.environ),
        )
        self.log = self.recorder.log
        self.is_recording = False  # True from the first report to the end
        self._measurement = measurement
        self._lock = threading.RLock()
        self._sender: Sender | None = None
        self._has_final_identity = False
        self._ordinal = None
        self._may_announce = True
        self._is_muted = self.options.disabled

    def _record_the_first(self, values: Sequence[Any]) -> None:
        with self.log.guard("report()"), self._lock:
            if self.is_recording:  # another thread came first
                self.recorder.report(values)
            elif self.has_ended:
                self.log.bad_input(
                    "ended",
                    "report() is ignored once a run has ended. Call init() to start another run",
                )
            elif not self._is_muted and self._settle_identity():
                self.is_recording, Session.reporting = True, Session.reporting or self
                if self.recorder.is_automatic:
                    self.counted_run = self.recorder.identity.run
                elif not self.owned_by_callback:
                    self.recorder.takes_over = self.counted_run
                try:
                    self.recorder.report(values)
                finally:
                    self._send_now()

    def _settle_identity(self) -> bool:
        """Read the identity again, now that the process group exists. Return if it may report."""
        if self._ordinal is None:  # or an interrupted first report would change the run's name
            self._ordinal = run_counter.count_run(is_unnamed=self.options.run is None)
        identity = identify(self.options.run, os.environ, self._ordinal)
        rank, world_size = identity.rank_info.rank, identity.rank_info.world_size
        if not self._may_report(identity):
            self._is_muted = True
            self.withdraw_provisional()
            self.end("exited", deadline=0.0)
            reporter = self.options.reporting_rank_for(rank, world_size)
            who = f"rank {reporter} reports for all ranks"
            if reporter >= world_size:
                who = f"reporting_rank={reporter} is not one of the {world_size} ranks"
            self.log.warn("scope", f'rank {rank}\'s reports are ignored: scope is "job", and {who}')
            return False
        if world_size % self.options.shared_by:
            self.log.warn(
                "shared_by",
                f"shared_by={self.options.shared_by} does not divide the world size, {world_size}. "
                "Set it to the number of processes that report the same work",
            )
        self.recorder.identity, self._has_final_identity = identity, True
        return True

    def _identity(self) -> Identity:
        """Return the identity of the first report. Before that report, read it anew."""
        if self._has_final_identity:
            return self.recorder.identity
        return identify(self.options.run, os.environ, run_counter.unnamed_runs + 1)

    def _may_report(self, identity: Identity) -> bool:
        info = identity.rank_info
        return self.options.reporting_rank_for(info.rank, info.world_size) == info.rank

    def _find_device(self) -> Device:
        return find_device(self.recorder.identity.rank_info, self.options.devices, os.environ)

    def _begin(self, kind: BlockKind) -> End:
        """Begin a block, and return the function that ends it."""
        if self._is_muted or self.has_ended:
            return lambda: None
        recorder = self.recorder

        def end() -> None:
            if recorder is not self.recorder:
                return  # this is a child that was forked inside the block
            try:
                recorder.end((kind, handle))
            except BaseException:
                handle.was_interrupted = True
                raise
            handle.has_ended = True

        handle = BlockHandle(end)
        try:
            recorder.begin((kind, handle))
        except BaseException:
            handle.was_interrupted = True
            raise
        return end

    def _take_over(self, earlier: "Session") -> None:
        """Go on from the earlier session if it never reported: it was the start of this run."""
        if not (earlier.is_recording or earlier.has_ended):
            self.recorder.inherit(earlier.recorder)
            self._take_sender(earlier)

    def _take_sender(self, earlier: "Session") -> None:
        """Go on under the same id, so that the daemon keeps no run of the earlier name."""
        sender, identity = earlier._sender, self._identity()
        if sender and self._may_report(identity) and sender.suits(self.options):
            self.recorder.identity = identity
            self.recorder.take_id_of(earlier.recorder)
            flush_at_exit(self)
            sender.recorder, self._sender, earlier._sender = self.recorder, sender, None

    def _announce(self) -> None:
        """Let the daemon see the run start, under an identity that may still change."""
        if self._may_report(identity := self._identity()):
            self.recorder.identity = identity
            self._send_now()
        else:
            self.withdraw_provisional()

    def _announce_stage(self) -> None:
        """Announce the run for `progress()`. A pool's workers must not: they look like the rank."""
        with self.log.guard("progress()"), self._lock:
            if self._sender is not None or not self._may_announce:
                return
            self._may_announce = False
            if in_worker_process() and (self._group_is_parents or not has_process_group()):
                self.log.warn(
                    "worker",
                    "progress() is ignored in a worker process: call it from the rank's main "
                    "process",
                )
            else:
                self._announce()

    def _send_now(self) -> None:
        if self._sender is None and (earlier := Session.provisional):
            self._take_sender(earlier)
            self.withdraw_provisional()
        if self._sender is None:
            flush_at_exit(self)
            self._sender = Sender(self.options, self.recorder)
        self._sender.send_now()

    def _raise_senders_error(self) -> None:
        if self.options.strict and self._sender and (error := self._sender.error):
            self._sender.error = None
            raise error
