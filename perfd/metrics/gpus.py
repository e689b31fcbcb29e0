"""The series of this node's GPUs. Most come from the table of readings."""

from collections.abc import Iterator
from typing import Any

from perfd.devices.nvml.table import ROWS, SLICE_ROWS
from perfd.metrics.kinds import Group, Labels, Metric


def _reading(name: str, help: str, label: str | None = None) -> Metric:
    """Of a tuple whose first has `readings`."""
    if label is None:
        return Metric(name, help, lambda pair: [((), pair[0].readings.get(name))])

    def samples(pair: Any) -> Iterator[tuple[Labels, float]]:
        for key, value in pair[0].readings.items():
            if key.startswith(f"{name}/"):
                yield (key.partition("/")[2],), value

    return Metric(name, help, samples, (label,))


def _known(number: int | None) -> str:
    return "" if number is None else str(number)


_GPU = Group(
    "perfd_gpu_",
    ("gpu", "uuid"),
    "One set for each GPU of this node; `gpu` is NVML's index. A reading that the GPU does not "
    "support is absent, and all are absent once it has not answered for three poll intervals. "
    "[GPUs](gpus.md) has more.",
    lambda scrape: (
        ((str(gpu.index), gpu.uuid), (gpu, scrape.node.driver)) for gpu in scrape.node.gpus
    ),
    (
        Metric(
            "info",
            "Always 1. The labels name the GPU's model and the driver's version.",
            lambda pair: [((pair[0].name, pair[1]), 1)],
            ("name", "driver"),
        ),
        Metric(
            "up", "1 if the GPU answers NVML, and 0 if it is lost.", lambda pair: [((), pair[0].up)]
        ),
        Metric(
            "throttled",
            "1 while the GPU's clocks are held down for this reason, else 0.",
            lambda pair: [((reason,), held) for reason, held in pair[0].throttled.items()],
            ("reason",),
        ),
        *(_reading(row.name, row.help, row.label) for row in ROWS),
        _reading(
            "estimated_flops_utilization_ratio",
            "Estimated hardware FLOPs utilization of the GPU: tensor activity times the SM clock,"
            " divided by the clock of its peak.",
        ),
        _reading(
            "held_idle_seconds",
            "Seconds for which the GPU has held memory and done no work. 0 if it is not in that "
            "state.",
        ),
        _reading("xid_watched", "1 if the daemon counts this GPU's Xid errors, else 0."),
    ),
)

_XID = Group(
    "perfd_gpu_xid_",
    ("gpu", "uuid", "xid", "kind"),
    "One set for each code that a GPU has had since the daemon started, also once it is lost. "
    "`kind` is hardware, application, informational or other.",
    lambda scrape: (
        ((str(xid.gpu), xid.uuid, str(xid.code), xid.kind), xid) for xid in scrape.node.xids
    ),
    (
        Metric(
            "errors_total",
            "Xid errors with this code on the GPU, since the daemon started.",
            lambda xid: [((), xid.count)],
        ),
        Metric(
            "last_seen_timestamp_seconds",
            "Unix time of the GPU's latest Xid error with this code. Alert on this, since "
            "increase() misses a counter's first event.",
            lambda xid: [((), xid.last_seen)],
        ),
    ),
)

_SLICE = Group(
    "perfd_gpu_slice_",
    ("gpu", "uuid", "slice"),
    "One set for each MIG device, whose own UUID is `slice`. Those that share a `gpu_instance` "
    "each report all of its memory and activity.",
    lambda scrape: (
        ((str(gpu.index), gpu.uuid, each.uuid), (each,))
        for gpu in scrape.node.gpus
        for each in gpu.slices
        if gpu.up
    ),
    (
        Metric(
            "info",
            "Always 1. The labels name the MIG slice's profile and its GPU and compute instances.",
            lambda one: [
                ((one[0].name, _known(one[0].gpu_instance), _known(one[0].compute_instance)), 1)
            ],
            ("name", "gpu_instance", "compute_instance"),
        ),
        *(_reading(row.name, row.help.replace("the GPU", "the MIG slice")) for row in SLICE_ROWS),
    ),
)

GROUPS = (_GPU, _XID, _SLICE)
