"""Invented training runs, healthy or with one fault. Nothing here knows how findings are made.

Every run has jitter, devices that differ a little, brief delays, network congestion, loader
restarts, evaluations and saves. Some also have varying lengths, reports in bursts, evaluations
without pause(), saves that only rank 0 reports, or tokenizing. `Run` has the ranges.

A fault begins in mid-run, and costs 20 to 60% of the throughput. A hang costs all of it. A
bottleneck costs at least 25%, in a run whose other losses are small.
"""

import math
import random
from dataclasses import dataclass

RANK_FAULTS = ("slow_device", "throttled", "slow_input", "sporadic_input", "imbalance")
RUN_FAULTS = ("sudden_slowdown", "gradual_slowdown")
HANGS = ("rank_behind", "rank_killed", "loader_stuck")
# These need the phases of a step.
PHASE_FAULTS = ("slow_backward", "slow_under_fsdp", "collecting_rank")
BOTTLENECKS = ("slow_optimizer", "large_all_reduce", "uneven_lengths", "recompiling")
FAULTS = (*RANK_FAULTS, *PHASE_FAULTS, *BOTTLENECKS, *RUN_FAULTS, *HANGS, "stage_decay")


@dataclass
class RankStep:
    seconds: dict[str, float]  # by phase, up to its wait for the other ranks
    work: float  # 1 is the mean batch

    @property
    def busy(self):
        return sum(self.seconds.values())


class Run:
    """Everything about it follows from the seed."""

    def __init__(self, seed, fault=None):
        self.noise = draw = random.Random(seed)
        self.fault = fault
        self.world = draw.choice([2, 4, 8, 8, 16])
        self.step_seconds = math.exp(draw.uniform(math.log(0.3), math.log(20)))
        self.steps = max(200, round(600 / self.step_seconds))
        self.length_spread = draw.choice([0, 0.05, 0.15, 0.3])  # between ranks, at each step
        self.shared_spread = draw.choice([0, 0, 0.15])  # between steps, on all ranks alike
        self.has_buckets = draw.random() < 0.15  # one batch in five is twice as long
        self.jitter = draw.uniform(0.01, 0.05)
        self.speeds = [draw.lognormvariate(0, 0.015) for _ in range(self.world)]
        self.network_ratio = draw.uniform(0.05, 0.25)
        self.data_ratio = draw.uniform(0, 0.03)
        self.marked_ratio = draw.choice([1 / 3, 0.9])  # of compute: the forward pass, or most
        self.burst = draw.choice([1, 1, 1, 10]) if self.step_seconds < 3 else 1
        self.epoch_steps = draw.randint(60, 400)
        self.eval_steps = draw.randint(25, 100)
        self.eval_seconds = draw.uniform(2, 15) * max(self.step_seconds, 1)
        self.eval_is_marked = draw.random() < 0.7
        self.save_steps = draw.randint(50, 200)
        self.save_seconds = draw.uniform(5, 120)
        self.savers = draw.choice([1, self.world])
        self.tokenizes = fault == "stage_decay" or draw.random() < 0.25

        self.culprit = draw.randrange(self.world)
        self.onset = round(self.steps * draw.uniform(0.35, 0.5))
        self.cost = 0.2 + 0.4 * draw.random() ** 2  # of throughput; most are near 20%
        self.has_phases = fault in (*PHASE_FAULTS, *BOTTLENECKS) or draw.random() < 0.6
        self.optimizer_ratio = draw.uniform(0.01, 0.08)
        self.layers = 4 if fault == "slow_under_fsdp" or draw.random() < 0.2 else 1
        if fault in BOTTLENECKS:  # it must be above the threshold, and the run's largest cause
            self.cost = max(self.cost, 0.25)
            self.length_spread, self.has_buckets = min(self.length_spread, 0.05), False
            self.network_ratio, self.eval_is_marked = min(self.network_ratio, 0.15), True
        self.size = 0.0
        self._congestion = 0.0
        if fault in (*RANK_FAULTS, *PHASE_FAULTS, *BOTTLENECKS, *RUN_FAULTS):
            self._size_the_fault(seed)

    def step(self, number, strength):
        """Each rank's part in a step, and the time that they then spend together."""
        draw, base, size = self.noise, self.step_seconds, self.size * strength
        shared = draw.lognormvariate(0, self.shared_spread)
        ranks = []
        for rank, speed in enumerate(self.speeds):
            fault = self.fault if rank == self.culprit or self.fault in BOTTLENECKS else None
            work = shared * draw.lognormvariate(0, self.length_spread)
            work *= 2 if draw.random() < 0.2 and self.has_buckets else 1
            work *= 1 + size if fault == "imbalance" else 1
            work *= (1 + size) ** draw.uniform(-1, 1) if fault == "uneven_lengths" else 1
            # Short batches have a fixed cost, and long ones slower attention kernels.
            compute = base * (0.1 + 0.9 * work**1.05) * speed * draw.lognormvariate(0, self.jitter)
            compute *= 1 + size if fault in ("slow_device", "throttled", "slow_under_fsdp") else 1
            data = base * self.data_ratio * draw.expovariate(1)
            hiccup, length, is_spike = draw.random(), draw.uniform(0.5, 3), draw.random() < 0.2
            collection = base * length if hiccup < 0.003 else 0
            if 0.003 <= hiccup < 0.006:  # a slow read
                data += base * length
            if number % self.epoch_steps == 0:  # the loader's workers start again
                data += 3 * length
            if fault == "slow_input":
                data += base * size
            elif fault == "sporadic_input" and is_spike:
                data += 5 * base * size
            seconds = {
                "data": data,
                "compile": 8 * base * size * (fault == "recompiling" and number % 8 == 0),
                "gc": collection + 2 * base * size * (fault == "collecting_rank" and number % 2),
                "forward": compute / 3,
                "backward": compute * (2 / 3 + size * (fault == "slow_backward")),
                "optimizer": base * (self.optimizer_ratio + size * (fault == "slow_optimizer")),
            }
            ranks.append(RankStep(seconds, work))
        # Other jobs load the network, for about 20 s at a time.
        keep = math.exp(-base / 20)
        self._congestion = keep * self._congestion + math.sqrt(1 - keep**2) * draw.gauss(0, 0.15)
        together = base * self.network_ratio * math.exp(self._congestion)
        return ranks, together + (
            base * size if self.fault in (*RUN_FAULTS, "large_all_reduce") else 0
        )

    def strength(self, number):
        """How much of the fault there is at a step, from 0 to 1."""
        if self.fault == "gradual_slowdown":  # it is complete at 85% of the run
            return min(max((number - self.onset / 2) / (0.85 * self.steps - self.onset / 2), 0), 1)
        return float(self.onset <= number <= self.steps)

    def _size_the_fault(self, seed):
        """So that the same 400 steps lose `cost` of their throughput to it."""
        noise = self.noise

        def throughput(size):
            self.noise, self.size, self._congestion = random.Random(f"sizing {seed}"), size, 0.0
            steps = [self.step(number, 1) for number in range(1, 401)]
            seconds = sum(max(r.busy for r in ranks) + rest for ranks, rest in steps)
            return sum(rank.work for ranks, _ in steps for rank in ranks) / seconds

        healthy, low, high = throughput(0), 0.0, 16.0
        for _ in range(11):
            middle = (low + high) / 2
            is_enough = throughput(middle) <= healthy * (1 - self.cost)
            low, high = (low, middle) if is_enough else (middle, high)
        self.cost = 1 - throughput(high) / healthy  # less, if no size can cost that much
        self.noise = noise
