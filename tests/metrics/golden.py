"""Prints golden.prom: a scrape of simulated runs and GPUs that holds every metric."""

from dataclasses import replace

from perfd.client._environment.device import Device
from perfd.devices.nvml.table import ROWS, SLICE_ROWS
from perfd.devices.readings import Gpu, NodeStatus, Slice, Xid
from perfd.metrics.catalog import Scrape
from perfd.metrics.exposition import render
from perfd.protocol import Parallelism
from tests.support.processes import H100, FakeDriver
from tests.support.simulation import Simulation

LABELS = {"reason": "sw_thermal", "kind": "corrected", "cause": "correctable", "direction": "tx"}
READINGS = {f"{row.name}/{LABELS[row.label]}" if row.label else row.name: 1 for row in ROWS} | {
    "estimated_flops_utilization_ratio": 0.5,
    "held_idle_seconds": 0,
    "xid_watched": 1,
}
SLICE = Slice(
    uuid="MIG-1",
    name=f"{H100} MIG 1g.10gb",
    gpu_instance=9,
    compute_instance=0,
    readings={row.name: 1 for row in SLICE_ROWS},
)


def golden_scrape():
    sim, uuid = Simulation(), FakeDriver.uuid
    sim.now -= 42  # the other runs keep the times that they have in the released scrape
    sim.restart_daemon()
    (stage,) = sim.job(2, heard=[1], run="pipeline", shared_by=2, scope="rank")
    stage.recorder.parallelism = Parallelism(pipeline=2, stage=1, microbatches=7)
    sim.steps([stage], 21, lambda *_: {"forward": 0.25, "backward": 0.625, "bubble": 0.125})
    stage.end()
    (grpo,) = sim.job(1, run="grpo")
    sim.steps([grpo], 21, lambda *_: {"generation": 0.5, "forward": 0.125, "backward": 0.375})
    grpo.end()
    throttled = {"sw_power_cap": True, "hw_thermal": False}
    sim.gpus = (
        Gpu(index=0, uuid=uuid(0), name=H100, up=True, readings=READINGS, throttled=throttled),
        Gpu(index=1, uuid=uuid(1), name=H100),
        Gpu(index=2, uuid=uuid(2), name=H100, up=True, is_partitioned=True, slices=(SLICE,)),
    )
    options = {"run": "llama", "per_node": 2, "total_steps": 111, "attention": "causal"}
    llama = [sim.rank(rank, 4, device=Device(H100, (uuid(rank),)), **options) for rank in (0, 1)]
    odd = sim.rank(run='a "quoted\\"\n模型', device_name="Future X1")
    extras = {"padding": (1000, 98.94e12), "recompute": 98.94e12, "samples": 4}
    for done in (100, 200):
        llama[0].recorder.progress("tokenize", done, 400)
        sim.wait(1)
    for rank in llama:
        rank.resident_bytes = 8e9
    for step in range(1, 12):
        with sim.pause(llama, "data"):
            sim.wait(0.125)
        for rank in llama:
            rank.recorder.begin_compute()
        sim.wait(0.25)
        for rank in llama:
            rank.recorder.end_compute()
        sim.wait(0.625)
        sim.gpus = (replace(sim.gpus[0], joules=650 * step, read_at=sim.now), *sim.gpus[1:])
        for rank in (*llama, odd):
            rank.report(step, 3000, 395.76e12, **extras)
    sim.flush()

    xid = Xid(gpu=1, uuid=uuid(1), code=79, count=1, last_seen=1_700_001_000)
    node = NodeStatus(
        nvml_up=True, poll_age_seconds=0.5, driver="580.00.00", gpus=sim.gpus, xids=(xid,)
    )
    snapshots = {"accepted": 21, "stale": 0, "invalid": 0, "denied": 0}
    views = sim.ledger.views(sim.now)
    scrape = Scrape(views, node, snapshots, {"runs": 0}, sim.ledger.detector_errors, len(sim.gpus))
    return render(scrape).decode()


if __name__ == "__main__":
    print(golden_scrape(), end="")
