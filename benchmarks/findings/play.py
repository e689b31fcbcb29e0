"""Plays a run through the client's recorder and the daemon's ledger, on a simulated clock."""

from functools import partial
from statistics import fmean

from benchmarks.findings.runs import HANGS
from perfd.accounting import Ledger, Limits
from perfd.client._environment.device import Device
from perfd.client._environment.identity import Identity
from perfd.client._environment.launchers import RankInfo
from perfd.client._options import Options
from perfd.client._recording.recorder import Recorder
from perfd.devices.rating import DevicePeak
from perfd.simulation._steps import play_step
from perfd.simulation.timeline import Timeline

LOOK_SECONDS = 5
_STAGE_SECONDS = 600
_FINE = DevicePeak(
    device="simulated", precision="bf16", peak_flops_per_second=1e15, source="client"
)
_HOT = DevicePeak(**{**vars(_FINE), "throttled": frozenset({"sw_thermal"})})


class Play:
    def __init__(self, run):
        self.run = run
        self.sightings = []  # (time, findings)
        self.steps = []  # (the time of its end, its seconds by cause as a mean over the ranks)
        self.fault_from = self.fault_until = None
        self._timeline = timeline = Timeline()
        self._ledger = Ledger(Limits(), 0)
        self._is_hot = False
        self._ranks = {}
        for rank in range(run.world):
            identity = Identity("run", RankInfo("none", rank, run.world, rank, run.world))
            self._ranks[rank] = Recorder(Options(), identity, Device, timeline.clock)
            send = partial(timeline.every, Options.interval, partial(self._send, rank))
            timeline.after(run.noise.uniform(0, Options.interval), send)
        timeline.every(LOOK_SECONDS, self._look)

        if run.tokenizes:
            self._tokenize()
        if run.fault != "stage_decay":
            self._train()

    def _send(self, rank):
        if rank in self._ranks:
            is_hot = self._is_hot and rank == self.run.culprit and self.run.noise.random() < 0.7
            snapshot = self._ranks[rank].snapshot()
            self._ledger.ingest(snapshot, _HOT if is_hot else _FINE, self._timeline.now)
        return True

    def _look(self):
        views = self._ledger.views(self._timeline.now)
        found = [finding for view in views for finding in view.findings]
        self.sightings.append((self._timeline.now, found))
        return True

    def _wait(self, seconds):
        self._timeline.run_until(self._timeline.now + seconds)

    def _tokenize(self):
        """Each shard has its own pace. The fault divides that by 2.5 to 80, little by little."""
        run, done, shard = self.run, 0, 1
        decay = run.noise.uniform(0.4, 1.9) if run.fault == "stage_decay" else 0
        self.fault_from = 0 if decay else None
        for second in range(_STAGE_SECONDS):
            shard = run.noise.lognormvariate(0, 0.15) if second % 40 == 0 else shard
            slowing = 10 ** (decay * min(second / (0.8 * _STAGE_SECONDS), 1))
            done += 400 * shard * run.noise.lognormvariate(0, 0.3) / slowing
            self._ranks[run.culprit].progress("tokenize", round(done))
            self._wait(1)

    def _train(self):
        run, unreported = self.run, []
        # A fault is followed by as many steps again, to see its finding clear.
        for number in range(1, run.steps + (run.steps // 2 if run.fault else 0) + 1):
            strength = run.strength(number) if run.fault and number <= run.steps else 0
            if strength and self.fault_from is None:
                self.fault_from = self._timeline.now
            elif number == run.steps + 1:
                self.fault_until = self._timeline.now
            if strength and run.fault in HANGS:
                self._hang(number)
                return
            self._is_hot = bool(strength) and run.fault == "throttled"
            unreported.append((number, self._step(number, strength)))
            if number % run.burst == 0:
                for step, works in unreported:
                    self._report(step, works)
                unreported = []
            if number % run.eval_steps == 0:
                self._pause("eval", run.eval_seconds, run.world if run.eval_is_marked else 0)
            if number % run.save_steps == 0:
                self._pause("checkpoint", run.save_seconds, run.savers)

    def _step(self, number, strength):
        parts, together = self.run.step(number, strength)
        longest = max(part.busy for part in parts)
        for rank, part in zip(self._ranks.values(), parts, strict=True):
            if self.run.has_phases:
                self._play_phases(rank, part.seconds, longest - part.busy + together)
            else:
                self._play_blocks(rank, part)
        self._wait(longest + together + 1e-9)
        causes = {name: fmean(part.seconds[name] for part in parts) for name in parts[0].seconds}
        causes |= {"communication": together, "waiting": longest - sum(causes.values())}
        # One rank's collection stops all of them.
        stopped = min(max(part.seconds["gc"] for part in parts) - causes["gc"], causes["waiting"])
        self.steps.append((self._timeline.now, causes | {"waiting for gc": stopped}))
        return dict(enumerate(part.work for part in parts))

    def _play_phases(self, rank, seconds, waited):
        """With several layers, a rank waits inside both passes, as under FSDP."""
        layers, phases = self.run.layers, []
        for name, part in seconds.items():
            if name in ("forward", "backward") and layers > 1:
                phases += [(name, part / layers), ("communication", waited / layers / 2)] * layers
            else:
                phases += [(name, part), ("communication", waited * (name == "backward"))]
        play_step(self._timeline, rank, phases)

    def _play_blocks(self, rank, part):
        after, data = self._timeline.after, part.seconds["data"]
        compute = sum(part.seconds[name] for name in ("gc", "forward", "backward"))
        rank.begin_pause("data")
        after(data, partial(rank.end_pause, "data"))
        after(data, rank.begin_compute)
        after(data + compute * self.run.marked_ratio, rank.end_compute)

    def _report(self, step, works):
        for rank, work in works.items():
            flops = work * 4.5e14 * self.run.step_seconds
            self._ranks[rank].report((step, round(work * 4096), flops, 0, 0, 0, 0))

    def _pause(self, name, seconds, markers):
        ranks = list(self._ranks.values())[:markers]
        for rank in ranks:
            rank.begin_pause(name)
        if markers and self.run.has_phases:  # the others wait for them
            for rank in list(self._ranks.values())[markers:]:
                play_step(self._timeline, rank, [("communication", seconds)])
        self._wait(seconds)
        for rank in ranks:
            rank.end_pause(name)
        if not markers:
            self.steps.append((self._timeline.now, {"rest": seconds}))

    def _hang(self, number):
        run = self.run
        if run.fault == "rank_killed":
            del self._ranks[run.culprit]
        elif run.fault == "loader_stuck":
            self._ranks[run.culprit].begin_pause("data")
        else:
            works = self._step(number, 0)
            del works[run.culprit]
            self._report(number, works)
        self._wait(900)
