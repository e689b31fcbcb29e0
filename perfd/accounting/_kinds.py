"""Lists every kind of finding, with its thresholds.

The detectors, the API, the command line, the rules and the dashboards all read this table.
"""

from dataclasses import dataclass

MOST_OF_A_KIND = 16  # findings. Every reply to every rank holds them


@dataclass(frozen=True)
class Kind:
    name: str
    title: str  # on the dashboards
    threshold: float = 0  # the comment above each kind says what it is compared with
    min_cost: float = 0  # the least share of a step that the fault must cost
    withholds_mfu: bool = False  # the run has no MFU while it holds
    is_cause: bool = False  # it holds the run up, so it is worth telling also after it has cleared
    is_severe: bool = False
    needs_history: bool = False  # only the daemon that has the run's past can find it


DUPLICATE_RANK = Kind("duplicate_rank", "two jobs share the name", withholds_mfu=True)
AMBIGUOUS_SCOPE = Kind("ambiguous_scope", "scope is ambiguous", withholds_mfu=True)
UNKNOWN_PEAK = Kind("unknown_peak", "peak is unknown", withholds_mfu=True)
# The MFU.
IMPLAUSIBLE_MFU = Kind("implausible_mfu", "MFU is above 100%", 1)
FAILED_RANK = Kind("failed_rank", "a rank has failed", is_cause=True, is_severe=True)
HUNG_RANK = Kind("hung_rank", "a rank hangs", is_cause=True, is_severe=True)
# A rank's time per FLOP, divided by its peers'.
SLOW_DEVICE = Kind("slow_device", "a device is slow", 1.15, min_cost=0.02, is_cause=True)
# The share of a step that a rank's host takes beyond its peers', in gc, the optimizer and the rest.
SLOW_HOST = Kind("slow_host", "a host is slow", 0.1, is_cause=True)
# The share of its time that a rank waits for data, beyond its peers' share.
SLOW_INPUT = Kind("slow_input", "waits for data", 0.1, is_cause=True)
# A rank's work in a step, divided by its peers'.
IMBALANCE = Kind("imbalance", "work is uneven", 1.15, is_cause=True)
# The time that a pipeline's stage works in a step, divided by that of the other stages.
SLOW_PIPELINE_STAGE = Kind(
    "slow_pipeline_stage", "a pipeline stage is slow", 1.15, min_cost=0.05, is_cause=True
)
# The share of readings that show a fault. The flags come and go while a GPU sits at its limit.
THROTTLED = Kind("throttled", "a GPU is throttled", 0.3, is_cause=True)
# The share of recent step time that one avoidable cause takes.
BOTTLENECK = Kind("bottleneck", "has a bottleneck", 0.2, is_cause=True)
# The share of its earlier rate that the run has lost.
SLOWDOWN = Kind("slowdown", "slower than before", 0.12, is_cause=True, needs_history=True)
# The same for a stage. Its items differ more than steps do.
STAGE_SLOWDOWN = Kind("stage_slowdown", "preparation slows", 0.5, is_cause=True, needs_history=True)

# By name, in the order above, which is the order that a run's findings are shown in.
KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
