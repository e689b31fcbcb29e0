"""The dashboards' words and colours for states, problems and causes, and their advice."""

from collections.abc import Mapping
from typing import Any

from perfd.accounting._causes import cause_of
from perfd.accounting._kinds import KINDS
from tools.rules.latest import NO_END_CODE
from tools.rules.promql import STATE_CODES

Words = Mapping[Any, tuple[str, str]]  # a value's text and colour
ANY_OTHER = "*"  # the key for all values that have none

GREY = "#8e8e9a"
_STATE_COLOURS = {
    "failed": "red",
    "silent": "purple",
    "paused": "blue",
    "stalled": "orange",
    "starting": "super-light-blue",
    "running": "green",
}
STATES: Words = {
    **{code: (state, _STATE_COLOURS.get(state, GREY)) for state, code in STATE_CODES.items()},
    NO_END_CODE: ("lost contact", "purple"),
}
ABOUT_ENDS = (
    "A run that has ended shows how it ended. A run whose data just stopped, for example "
    'because it was killed, shows "lost contact".'
)
ABOUT_SHORT_PROBLEMS = (
    "A short stall or failure fills a whole interval of the time axis, so that it stays visible in "
    "a long time range."
)

HARDWARE: Words = {
    "PerfdDaemonDown": ("daemon does not answer", "red"),
    "PerfdNvmlStuck": ("NVML is stuck", "red"),
    "PerfdNoGpus": ("perfd sees no GPU", "orange"),
    "PerfdGpuLost": ("GPU is lost", "red"),
    "PerfdGpuThermalThrottling": ("GPU is slowed by heat", "orange"),
    "PerfdGpuXid": ("GPU had a hardware Xid", "red"),
    "PerfdGpuEccErrors": ("GPU has ECC errors", "red"),
    "PerfdGpuRemapPending": ("GPU needs a reset", "orange"),
    "PerfdGpuRemapFailed": ("GPU memory is broken", "red"),
    "none": ("none", "green"),
}
PROBLEMS: Words = {
    **HARDWARE,
    **{kind.name: (kind.title, "red" if kind.is_severe else "orange") for kind in KINDS.values()},
    STATE_CODES["failed"]: ("the run has failed", "red"),
    STATE_CODES["silent"]: ("ranks went silent", "red"),
    STATE_CODES["stalled"]: ("the run makes no steps", "red"),
    NO_END_CODE: ("lost contact", "purple"),
    "no_outage": ("no stall, failure or broken GPU", "green"),
    "no_finding": ("no slow rank or bottleneck found", "green"),
    "lost_node": ("a node does not answer", "red"),
    "ranks_missing": ("ranks are missing", "orange"),
}


def _plain(texts: Mapping[Any, str]) -> Words:
    return {key: (text, "text") for key, text in texts.items()}


_DRAIN = "Drain the node, and restart the job on other GPUs."
PROBLEM_ADVICE = _plain(
    {
        "no_outage": "Nothing.",
        "no_finding": "Nothing. The table below shows what could still be faster.",
        STATE_CODES["failed"]: "Read the log of the rank that failed first. Then restart the job.",
        STATE_CODES["silent"]: "If nobody cancelled the job, read its log and restart it.",
        STATE_CODES["stalled"]: "Use the command perfd stacks to see where each rank is.",
        "lost_node": "Check the node. If it is down, restart the job without it.",
        "ranks_missing": "Check that each node's daemon is scraped and accepts the trainer.",
        "duplicate_rank": "Give each job its own PERFD_RUN, or end the old processes.",
        "ambiguous_scope": "Report from every rank, or set scope in the trainer.",
        "unknown_peak": "Add the device to --peaks, or set PERFD_PEAK_TFLOPS.",
        "implausible_mfu": "Check the trainer's FLOPs, shared_by, scope and precision.",
        "failed_rank": "Use the command perfd stacks to see the exception. Then read the log.",
        "hung_rank": "Use the command perfd stacks to see where it is. Read its node's kernel log.",
        "slow_device": "Check the GPU's clocks and power limit, or move the run off this node.",
        "slow_host": "Check the node's CPUs. Look for garbage collection or extra work.",
        "slow_input": "Add loader workers, and check the shard and the storage.",
        "imbalance": "Shuffle across shards, or balance the batches by length.",
        "slow_pipeline_stage": "Give the busiest stage in Ranks fewer layers, or check its GPUs.",
        "throttled": "Check the GPU's cooling and power, or move the run off this node.",
        "bottleneck": "See the largest cause in the table below.",
        "slowdown": "Fix the other problems first. Then compare the phases before and after.",
        "stage_slowdown": "Look at this rank's memory, under Memory and preparation.",
        "PerfdGpuLost": _DRAIN,
        "PerfdGpuXid": _DRAIN,
        "PerfdGpuEccErrors": f"{_DRAIN} Use an earlier checkpoint.",
        "PerfdGpuRemapPending": "Reset the GPU after this run.",
        "PerfdGpuRemapFailed": "Take the GPU out of service.",
    }
)

CAUSES: Words = {
    "model": ("training (MFU)", "green"),
    "padding": ("padding", "yellow"),
    "recompute": ("recomputation", "super-light-green"),
    "kernels": ("kernels below the peak", GREY),
    "untimed": ("steps, phases not timed", GREY),
    "no_flops": ("steps, MFU unknown", GREY),
    "data": ("waiting for data", "orange"),
    "optimizer": ("optimizer", "yellow"),
    "communication": ("communication", "blue"),
    "waiting": ("waiting for slower ranks", "orange"),
    "bubble": ("waiting for other pipeline stages", "light-blue"),
    "gc": ("garbage collection", "orange"),
    "compile": ("compilation", "purple"),
    "rest": ("other code in the step", GREY),
    "eval": ("evaluation", "purple"),
    "checkpoint": ("checkpoints", "blue"),
    "other": ("other pauses", "super-light-purple"),
    "stalled": ("stalls", "red"),
}
CAUSE_ADVICE = _plain(
    {
        **{name: cause_of(name).advice for name in CAUSES},
        **{name: cause_of(name).advice for name in ("generation", "reward", "reference")},
        "model": "This is the useful work.",
        "recompute": "Recompute fewer layers, if the memory allows it.",
        "kernels": "Some loss is normal. Try a larger batch, or torch.compile.",
        "untimed": "Start the job with perfd run to see its phases.",
        "no_flops": "Report FLOPs, and give the device's peak.",
        "waiting": "See the problems above, and the top rows of Ranks.",
        "stalled": "See the problems above. Wrap long saves in pause().",
        "communication": "Use more gradient accumulation, or check the network.",
        "optimizer": "Use a fused optimizer, or more gradient accumulation.",
        "gc": "Call gc.freeze() after set-up.",
        "compile": "Run with TORCH_LOGS=recompiles to see why.",
        "rest": "Look for logging, .item() or a slow loss.",
        ANY_OTHER: cause_of("").advice,
    }
)
