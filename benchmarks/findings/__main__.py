"""How often findings name a fault, and how often they accuse a healthy run. All is simulated.

python -m benchmarks.findings [--healthy N] [--faulty N] [--seed N]

runs.py invents the runs. The daemon has its default settings, and the ranks send no stacks.

- A fault is found if a finding has the right kind and rank during the fault. The run must have no
  other finding, except `slowdown` beside a fault that slows the steps.
- A fault has cleared if there is no finding after half as many steps again.
- A real bottleneck is not a false finding. It is real if its cause took 18% or more of some stretch
  of the latest 16 or more steps, by the simulation's own times. 81 of 300 healthy runs have one.

docs/testing.md has the results. Two of the 11 misses are decays of tokenizing that go unseen. The
other nine are named, but their runs also have a wrong finding. In six, that is `hung_rank` beside
a loader that is slow now and then.
"""

import argparse
import multiprocessing
import statistics
import sys
from typing import NamedTuple

from benchmarks.findings.play import Play
from benchmarks.findings.runs import BOTTLENECKS, FAULTS, HANGS, RUN_FAULTS, Run

LEAST_FOUND, MOST_ACCUSED = 0.95, 0.01
# A run without a planted fault may have a real bottleneck, such as its uneven lengths.
REAL_SHARE, FEWEST_STEPS = 0.18, 16
KINDS = {
    "throttled": ("throttled", "slow_device"),
    "sporadic_input": ("slow_input",),
    "stage_decay": ("stage_slowdown",),
    **dict.fromkeys(("slow_backward", "slow_under_fsdp"), ("slow_device",)),
    "collecting_rank": ("slow_host",),
    "slow_optimizer": ("bottleneck optimizer",),
    "large_all_reduce": ("bottleneck communication",),
    "uneven_lengths": ("bottleneck waiting",),
    "recompiling": ("bottleneck compile",),
    **dict.fromkeys(RUN_FAULTS, ("slowdown",)),
    **dict.fromkeys(HANGS, ("hung_rank",)),
}


class Outcome(NamedTuple):
    seed: int
    fault: str | None
    missed: set
    wrong: set
    seconds_to_find: float | None = None
    has_cleared: bool | None = None
    has_a_real_bottleneck: bool = False

    @property
    def is_right(self):
        return not self.missed and not self.wrong


def is_real(play, moment, cause):
    """Whether the cause has taken its share of some stretch of the latest steps."""
    steps = [causes for ended_at, causes in play.steps if ended_at <= moment]
    part = whole = 0
    for count, causes in enumerate(reversed(steps), 1):
        part += causes.get(cause, 0) + causes.get(f"waiting for {cause}", 0)
        whole += sum(causes.values()) - causes.get("waiting for gc", 0)
        if count >= FEWEST_STEPS and part >= REAL_SHARE * whole:
            return True
    return False


def sightings(play):
    """Yield each time, its findings as (kind, rank), and the real bottlenecks among them."""
    for moment, findings in play.sightings:
        found, real = set(), set()
        for each in findings:
            kind = f"bottleneck {each.cause}" if each.kind == "bottleneck" else each.kind
            found |= {(kind, each.rank)}
            found |= {(k, None if k == "slowdown" else each.rank) for k in each.explains}
            if each.kind == "bottleneck" and is_real(play, moment, each.cause):
                real.add((kind, None))
        yield moment, found, real


def judge(seed, fault=None):
    """A fault is found if its kind names its rank while it lasts, and nothing else is blamed."""
    run = Run(seed, fault)
    while run.cost < 0.2:  # imbalance between two ranks cannot always cost that much
        run = Run(seed := seed + 1_000_000, fault)
    play = Play(run)
    seen = list(sightings(play))
    if fault is None:
        wrong = set().union(*(found - real for _, found, real in seen))
        return Outcome(seed, None, set(), wrong, has_a_real_bottleneck=any(r for *_, r in seen))

    rank = None if fault in (*RUN_FAULTS, *BOTTLENECKS) else run.culprit
    wanted = {(kind, rank) for kind in KINDS.get(fault, (fault,))}
    allowed = wanted | (set() if fault in (*HANGS, "stage_decay") else {("slowdown", None)})
    missed, wrong, seconds_to_find = set(wanted), set(), None
    for moment, found, real in seen:
        wrong |= found - real - (allowed if moment >= play.fault_from else set())
        if missed and play.fault_from <= moment <= (play.fault_until or moment):
            missed -= found
            seconds_to_find = None if missed else moment - play.fault_from
    has_cleared = None if play.fault_until is None else seen[-1][1] == seen[-1][2]
    return Outcome(seed, fault, missed, wrong, seconds_to_find, has_cleared)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--healthy", type=int, default=300, help="how many healthy runs")
    parser.add_argument(
        "--faulty", type=int, default=20 * len(FAULTS), help="how many runs with a fault"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first run's")
    arguments = parser.parse_args()
    faults = [None] * arguments.healthy + [FAULTS[n % len(FAULTS)] for n in range(arguments.faulty)]
    with multiprocessing.Pool() as pool:
        outcomes = pool.starmap(judge, enumerate(faults, arguments.seed), chunksize=1)

    for outcome in outcomes:
        if not outcome.is_right:
            seed, fault, missed, wrong, *_ = outcome
            print(f"seed {seed}, {fault or 'healthy'}: missed {[*missed]}, wrong {[*wrong]}")
    print(
        "\nSimulated runs\n\n| Fault | Found | Median time to find | Cleared |\n|---|---|---|---|"
    )
    for fault in FAULTS:
        if some := [outcome for outcome in outcomes if outcome.fault == fault]:
            times = [each.seconds_to_find for each in some if not each.missed] or [float("nan")]
            ended = [each.has_cleared for each in some if each.has_cleared is not None]
            cleared = f"{sum(ended)} of {len(ended)}" if ended else ""
            found = f"{sum(each.is_right for each in some)} of {len(some)}"
            print(f"| {fault} | {found} | {statistics.median(times):.0f} s | {cleared} |")
    found = sum(outcome.is_right for outcome in outcomes if outcome.fault)
    accused = sum(not outcome.is_right for outcome in outcomes if not outcome.fault)
    print(f"\nFaults found: {found} of {arguments.faulty}")
    print(f"Healthy runs with a false finding: {accused} of {arguments.healthy}")
    print(f"Healthy runs with a real bottleneck: {sum(o.has_a_real_bottleneck for o in outcomes)}")
    return found < LEAST_FOUND * arguments.faulty or accused > MOST_ACCUSED * arguments.healthy


if __name__ == "__main__":
    sys.exit(main())
