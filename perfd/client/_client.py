"""The Client: a recorder and a sender, behind methods that do not raise."""

import contextlib
import copy
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from perfd.calibration import Measurement
from perfd.client import _lifecycle
from perfd.client._complaints import Complaints, warn
from perfd.client._device import Device, find_device
from perfd.client._identity import Identity, identify
from perfd.client._launchers import Place
from perfd.client._measuring import measure_peak
from perfd.client._naming import in_worker_process
from perfd.client._options import Options, resolve
from perfd.client._recorder import Recorder
from perfd.client._sender import Sender
from perfd.protocol import Scope, Status

_unnamed_runs = 0  # that have reported
# What a forked child inherited. Freeing its CUDA events there would abort the child.
_inherited: list[object] = []


class Client:
    """Reports one run. An argument left as None comes from PERFD_<NAME>, else its default.

    Args:
        run: The run's name. Default: the script's name and the launcher's job id.
        url: The daemon. Default: http://127.0.0.1:9473.
        shared_by: Ranks that report the same work (tensor, pipeline, context parallel).
        scope: "rank" if the counts are this rank's, "job" if they are the whole job's.
        reporting_rank: Who speaks under scope="job"; -1 is the last rank. Default: 0.
        cumulative: The counts are running totals.
        devices: Devices that each process drives. Default: 1.
        device_name: The name to look the peak up by. Default: torch's or the driver's.
        precision: The peak to rate against. Default: bf16, or fp16 on devices without it.
        peak_tflops: Dense TFLOP/s of one device, in place of the daemon's tables. "measure"
            times matmuls on this rank's device now, for about 3 seconds.
        total_steps: The step at which the run ends, for its ETA.
        warmup_steps: Steps left out of every rate. Default: 1.
        attention: A label for the attention convention that `flops` follows.

    Raises:
        TypeError, ValueError: An argument is wrong. No method raises after that.
    """

    _measurement: Measurement | None

    def __init__(
        self,
        run: str | None = None,
        *,
        url: str | None = None,
        shared_by: int | None = None,
        scope: Scope | None = None,
        reporting_rank: int | None = None,
        cumulative: bool | None = None,
        devices: int | None = None,
        device_name: str | None = None,
        precision: object = None,
        peak_tflops: float | Literal["measure"] | None = None,
        total_steps: int | None = None,
        warmup_steps: int | None = None,
        attention: str | None = None,
    ) -> None:
        arguments = dict(locals())
        del arguments["self"]
        self._set_up(resolve(arguments, os.environ))
        if self._options.peak_tflops == "measure" and not self._options.disabled:
            with self._guard("measuring the peak"):
                self._measurement = measure_peak(self._options)
                self._start_afresh()  # so that the time it took is not the run's
        # A spawned DataLoader worker runs a module-level init() again, and is no rank.
        if not self._options.disabled and not in_worker_process():
            with self._guard("init()"):
                self._announce()

    @classmethod
    def _on_first_use(cls) -> "Client":
        """The client behind a bare report(), which has no start to time a first step from."""
        client = cls.__new__(cls)
        client._set_up(_needing_warmup(resolve({}, os.environ)))
        if client._options.peak_tflops == "measure" and not client._options.disabled:
            warn("the peak is not measured: only init() does that, since training may have begun")
        return client

    def _set_up(self, options: Options) -> None:
        self._options = options
        self._ended = False
        self._measurement = None
        self._start_afresh()
        _lifecycle.enroll(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._complaints = Complaints(self._options.strict)
        self._recorder = Recorder(
            self._options,
            Identity("", Place()),
            self._find_device,
            time.monotonic,
            self._measurement,
        )
        self._sender: Sender | None = None
        self._recording = False
        self._muted = self._options.disabled

    def report(
        self,
        step: Any,
        tokens: Any,
        flops: Any = None,
        *,
        padding_tokens: Any = 0,
        padding_flops: Any = 0,
        recompute_flops: Any = 0,
        samples: Any = 0,
    ) -> None:
        """Record the work since the previous call. See `perfd.client.report`."""
        values = (step, tokens, flops, padding_tokens, padding_flops, recompute_flops, samples)
        try:
            if self._recording:
                self._recorder.report(values)
            elif not self._muted:
                self._first_report(values)
            if self._options.strict:
                self._raise_senders_error()
        except Exception as error:
            self._complaints.unexpected("report()", error)

    @contextlib.contextmanager
    def pause(self, name: str = "other") -> Iterator[None]:
        """Mark time without steps, such as "checkpoint" or "eval", so that it is no stall."""
        if name == "data":  # a loader that never delivers is a stall
            yield
            return
        recorder = self._recorder
        recorder.begin_pause()
        try:
            yield
        finally:
            recorder.end_pause()

    def stats(self) -> dict[str, Any]:
        """The run's figures from the daemon's last reply; empty before the first. Never blocks."""
        reply = self._sender.reply if self._sender else None
        if reply is None:
            return {}
        received_at, figures = reply
        return {
            **copy.deepcopy(figures),
            "age_seconds": time.monotonic() - received_at,
            "dropped_counts": self._recorder.dropped_counts,
        }

    def finish(self) -> None:
        """Say that the run ended well. Waits up to a second for the last snapshot to go."""
        with self._guard("finish()"):
            if not self._ended:
                _lifecycle.flush([self], "finished")
                self._raise_senders_error()

    @contextlib.contextmanager
    def _guard(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._complaints.unexpected(where, error)

    def _raise_senders_error(self) -> None:
        if self._options.strict and self._sender and (error := self._sender.error):
            self._sender.error = None
            raise error

    def _find_device(self) -> Device:
        return find_device(self._recorder.identity.place, self._options.devices, os.environ)

    def _speaker(self, place: Place) -> int:
        """The rank whose counts are wanted: under scope="job", one for all."""
        if self._options.scope != "job":
            return place.rank
        wanted = self._options.reporting_rank
        return place.world_size - 1 if wanted == -1 else wanted

    def _announce(self) -> None:
        """Let the daemon see the run start, under an identity that may still change."""
        identity = identify(self._options.run, os.environ, _unnamed_runs + 1)
        if self._speaker(identity.place) == identity.place.rank:
            self._recorder.identity = identity
            self._send_now()

    def _send_now(self) -> None:
        if self._sender is None:
            self._sender = Sender(self._options, self._recorder.snapshot)
            _lifecycle.flush_at_exit(self)
        else:
            self._sender.send_now()

    def _first_report(self, values: tuple[Any, ...]) -> None:
        with self._lock:
            if self._recording:  # another thread came first
                self._recorder.report(values)
            elif self._ended:
                self._complaints.bad_input(
                    "ended", "report() is ignored once a run has ended; init() starts another"
                )
            elif not self._muted and self._settle_identity():
                self._recording = True
                try:
                    self._recorder.report(values)
                finally:
                    self._send_now()

    def _settle_identity(self) -> bool:
        """Read the identity again, now that the process group exists. False if we stay silent."""
        global _unnamed_runs
        _unnamed_runs += self._options.run is None
        identity = identify(self._options.run, os.environ, _unnamed_runs)
        place, speaker = identity.place, self._speaker(identity.place)
        if speaker != place.rank:
            self._muted = True
            self._end("exited", deadline=0.0)
            who = f"rank {speaker} speaks for all"
            if speaker >= place.world_size:
                who = f"reporting_rank={speaker} is none of the {place.world_size} ranks"
            self._complaints.once(
                "scope", f'rank {place.rank}\'s reports are ignored: scope is "job", and {who}'
            )
            return False
        if place.world_size % self._options.shared_by:
            self._complaints.once(
                "shared_by",
                f"shared_by={self._options.shared_by} does not divide the world size, "
                f"{place.world_size}; it counts processes that report the same work",
            )
        self._recorder.identity = identity
        return True

    def _end(self, status: Status, deadline: float) -> None:
        with self._lock:
            if self._ended:
                return
            self._ended, self._recording = True, False
        if self._sender is None:
            return
        try:
            # Tensors in flight get half of the time, and the last snapshot the rest.
            give_up_at = deadline - _lifecycle.FLUSH_SECONDS / 2
            while not self._recorder.collect(give_up=time.monotonic() >= give_up_at):
                time.sleep(0.001)
        except Exception as error:  # such as a CUDA error that has just ended training
            self._complaints.once("collect", f"the last reports' tensors are lost: {error!r}")
        self._sender.send_now(status)

    def _flushed(self, deadline: float) -> bool:
        return self._sender is None or self._sender.wait(deadline - time.monotonic())

    def _reset(self) -> None:
        """In a forked child: keep the options, and none of the parent's work, locks or thread."""
        _inherited.append((self._recorder, self._sender))
        self._options = _needing_warmup(self._options)
        self._start_afresh()


def _needing_warmup(options: Options) -> Options:
    return replace(options, warmup_steps=max(options.warmup_steps, 1))
