"""Simulated ranks, cheap enough that one process can play thousands.

A few real recorders, with every kind of mark, write the snapshots. Each rank sends one of theirs
under its own identity.
"""

import random

from perfd.client._environment.device import Device
from perfd.client._environment.identity import Identity
from perfd.client._environment.launchers import RankInfo
from perfd.client._options import Options
from perfd.client._recording.recorder import Recorder
from perfd.client._transport import encode
from perfd.protocol import read_boot_id

INTERVAL = Options.interval
STEP_SECONDS, TOKENS, MFU, PEAK = 0.5, 8192, 0.4, 989.4e12
RECORDERS = 16


def uuid(rank):
    """The first eight are the stand-in driver's."""
    return f"GPU-fa4e0000-0000-4000-8000-{rank:012x}"


class _Trainer:
    def __init__(self, world, seed):
        self.now, self._step, self._random = 0.0, 0, random.Random(seed)
        self._recorder = Recorder(
            Options(total_steps=10**9),
            Identity("@run", RankInfo("torchrun", 0, world, 0, min(world, 8)), "@host", "@boot"),
            lambda: Device("NVIDIA H100 80GB HBM3", ("@uuid",)),
            lambda: self.now,
            resident_bytes=lambda: 9_000_000_000,
            allocator_bytes=lambda _: dict.fromkeys(("allocated", "reserved", "peak"), 6 * 10**10),
        )

    def template(self, until):
        recorder = self._recorder
        while (self._step + 1) * STEP_SECONDS <= until:
            self.now = self._step * STEP_SECONDS
            recorder.begin_pause("data")
            self.now += self._random.uniform(0.005, 0.015)
            recorder.end_pause("data")
            recorder.begin_compute()
            self.now += self._random.uniform(0.14, 0.16)
            recorder.end_compute()
            self._step += 1
            self.now = self._step * STEP_SECONDS
            recorder.report((self._step, TOKENS, MFU * PEAK * STEP_SECONDS, 512, 1e13, 0, 4))
        self.now = max(self.now, until)
        snapshot = recorder.snapshot()
        text = encode(snapshot).decode().replace(snapshot.client_id, "@id")
        text = text.replace('"rank":0', '"rank":@rank')
        for name in ("run", "host", "boot", "uuid", "id", "rank"):
            text = text.replace(f"@{name}", f"%({name})s")
        return text


class Job:
    """`runs` runs of `world` ranks each."""

    def __init__(self, world, runs=1):
        self.identities = [
            {
                "run": f"bench-{number // world}",
                "rank": number % world,
                "host": f"node-{number // 8}",
                "boot": f"boot-{number // 8}" if number >= 8 else read_boot_id(),
                "uuid": uuid(number),
                "id": f"{number:024x}",
            }
            for number in range(world * runs)
        ]
        self._trainers = [_Trainer(world, seed) for seed in range(min(world * runs, RECORDERS))]

    def interval(self, number):
        """Yields each rank's index, time and snapshot, spread evenly over that interval."""
        count, latest = len(self.identities), None
        for index, identity in enumerate(self.identities):
            at = (number + index / count) * INTERVAL
            if (trainer := self._trainers[index * len(self._trainers) // count]) is not latest:
                template, latest = trainer.template(at), trainer
            yield index, at, (template % identity).encode()
