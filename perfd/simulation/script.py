"""What happens in each hour of the simulation. A new kind of trouble is a scene here."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from perfd.client._options import Options
from perfd.protocol import Parallelism
from perfd.simulation.cluster import INVALID, Cluster
from perfd.simulation.jobs import Job, Recipe
from perfd.simulation.timeline import Action

PERIOD_SECONDS = 3600

_PRETRAIN = Recipe(mfu_ratio=0.42, step_seconds=6, tokens=49152, recompute_ratio=0.2, team="base")
_FINETUNE = Recipe(
    mfu_ratio=0.18,
    step_seconds=2,
    tokens=2400,
    team="tuning",
    padding_tokens=1600,
    utilization_ratio=0.71,
    compute_ratio=0.18,
    data_ratio=0.03,
    data_ratio_by_rank={2: 0.4},
    work_by_rank=(0.8, 1.6, 0.8, 0.8),
)
_SMALL = Recipe(mfu_ratio=0.3, step_seconds=1, tokens=16384, utilization_ratio=0.9)
_GRPO = replace(
    _SMALL, mfu_ratio=0.12, step_seconds=4, compute_ratio=0.1, generation_ratio=0.6, team="tuning"
)
_COLLECTING = replace(_SMALL, mfu_ratio=0.24, compute_ratio=0.19, gc_ratio_by_rank={1: 0.3})
_PIPELINE = replace(
    _SMALL,
    compute_ratio=0.24,
    work_by_rank=(0.8, 0.8, 1.2, 1.2),
    pipeline=Parallelism(pipeline=2, microbatches=16),
)
_SAVE_SECONDS = 45


class Scene(NamedTuple):
    minute: float
    text: str
    action: Action


def play(cluster: Cluster, began_at: float, announce: Callable[[Scene], None]) -> None:
    """Put the script on the cluster's timeline, for good. It began at Unix time `began_at`."""
    timeline = cluster.timeline
    cards = [card for node in cluster.large for card in node.cards]
    pretrain = Job(cluster, "pretrain", cards, _PRETRAIN, Options(total_steps=100_000))

    def perform(scene: Scene) -> None:
        announce(scene)
        scene.action()

    def begin_hour() -> bool:
        # One name is one run, so each hour's small runs need names of their own.
        stamp = time.strftime("%m%d-%H%M", time.gmtime(began_at + timeline.now))
        faults = (*_faulty_gpu(cluster, began_at), *_refused_trainer(cluster))
        for scene in (*_large_run(cluster, pretrain), *_shared_node(cluster, stamp), *faults):
            timeline.after(scene.minute * 60, partial(perform, scene))
        return True

    timeline.after(0, partial(perform, Scene(0, "pretrain starts", pretrain.start)))
    timeline.every(PERIOD_SECONDS, begin_hour)


def _spell(target: object, switch: str, start: float, end: float, *texts: str) -> Iterator[Scene]:
    """Turn a switch of the hardware on for a while."""
    yield Scene(start, texts[0], partial(setattr, target, switch, True))
    yield Scene(end, texts[1], partial(setattr, target, switch, False))


def _large_run(cluster: Cluster, job: Job) -> Iterator[Scene]:
    first, last = cluster.large[0], cluster.large[-1]

    def lose_node() -> None:
        last.is_up = False
        job.kill(last)

    for minute in (12, 32, 52):
        yield Scene(minute, "pretrain saves a checkpoint", partial(job.save, _SAVE_SECONDS))
    yield Scene(2, "rank 5 of pretrain hangs for five minutes", partial(job.hang, 5, 300))
    gpu = f"GPU 3 of {first.name}"
    yield from _spell(
        first.cards[3], "is_hot", 14, 30, f"{gpu} overheats and slows pretrain", f"{gpu} cools down"
    )
    yield Scene(34, f"{last.name} is lost, and pretrain waits for it", lose_node)
    yield Scene(41, "pretrain fails", partial(job.end, "failed"))
    yield Scene(43, f"{last.name} is back", partial(setattr, last, "is_up", True))
    yield Scene(44, "pretrain restarts from its checkpoint", job.start)


def _shared_node(cluster: Cluster, stamp: str) -> Iterator[Scene]:
    node = cluster.shared
    four, pair, other = node.cards[:4], node.cards[4:6], node.cards[6:7]

    def lifetime(job: Job, start: float, end: float, name: str, how: str) -> Iterator[Scene]:
        yield Scene(start, f"{name} starts{how}", job.start)
        yield Scene(end, f"{name} finishes", partial(job.end, "finished"))

    finetune = Job(cluster, f"finetune-{stamp}", four, _FINETUNE)
    yield from lifetime(
        finetune, 0, 50, "finetune", ", with much padding, uneven batches and one slow loader"
    )
    pipeline = Job(cluster, f"pipeline-{stamp}", four, _PIPELINE)
    yield from lifetime(
        pipeline, 50.25, 59, "pipeline", ", and its second pipeline stage has more work"
    )

    fp8 = Job(cluster, f"fp8-{stamp}", pair, _SMALL, Options(precision="fp8"))
    yield from lifetime(fp8, 3, 11, "fp8", ", on GPUs that have no fp8 peak")
    miscounted = Job(cluster, f"miscounted-{stamp}", pair, replace(_SMALL, mfu_ratio=2.4))
    yield from lifetime(miscounted, 13, 21, "miscounted", ", and reports 8 times its real FLOPs")
    trial = Job(cluster, f"trial-{stamp}", other, _SMALL)
    yield Scene(4, "trial starts under `perfd run`", trial.start)
    yield Scene(8, "trial is cancelled, which raises no alert", trial.cancel)
    grpo = Job(cluster, f"grpo-{stamp}", other, _GRPO)
    yield from lifetime(grpo, 9, 14, "grpo", ", and spends most of each step on generation")
    twins = [Job(cluster, f"twins-{stamp}", cards, _SMALL) for cards in (pair, other)]
    yield from lifetime(twins[0], 23, 33, "twins", "")
    yield from lifetime(twins[1], 25, 31, "a second job named twins", "")
    sweep = Job(cluster, f"sweep-{stamp}", pair, _COLLECTING)
    yield Scene(36, "sweep starts, and its rank 1 collects garbage in each step", sweep.start)
    yield Scene(47, "sweep is killed, without `perfd run`", sweep.kill)
    adapter = Job(cluster, f"adapter-{stamp}", other, _SMALL)
    yield Scene(
        32, "adapter tokenizes its data, more and more slowly", partial(adapter.start, 8 * 60)
    )
    yield Scene(59, "adapter finishes", partial(adapter.end, "finished"))
    gpu = f"GPU 6 of {node.name}"
    yield from _spell(
        other[0],
        "is_braked",
        44,
        59,
        f"{gpu} is throttled by its power brake",
        f"{gpu} is no longer throttled",
    )
    flaky = Job(cluster, f"flaky-{stamp}", pair, _SMALL)
    yield from lifetime(flaky, 49, 58, "flaky", "")

    def crash_and_restart() -> None:
        flaky.end("failed")
        flaky.start()

    for minute in (51, 53, 55):
        yield Scene(minute, "flaky fails, and restarts at once", crash_and_restart)

    nvml = f"NVML on {node.name}"
    yield from _spell(node, "nvml_is_stuck", 53, 58, f"{nvml} is stuck", f"{nvml} answers again")


def _refused_trainer(cluster: Cluster) -> Iterator[Scene]:
    node, timeline = cluster.shared, cluster.timeline

    def keep_sending(seconds: float) -> None:
        until = timeline.now + seconds

        def send() -> bool:
            cluster.send(node, INVALID)
            return timeline.now < until

        timeline.every(cluster.interval_seconds, send)

    text = f"a trainer on {node.name} sends invalid snapshots for eight minutes"
    yield Scene(22, text, partial(keep_sending, 8 * 60))


def _faulty_gpu(cluster: Cluster, began_at: float) -> Iterator[Scene]:
    card, gpu = cluster.shared.cards[7], f"GPU 7 of {cluster.shared.name}"

    def xid(minute: float, code: int) -> Scene:
        def happen() -> None:
            card.have_xid(code, began_at + cluster.timeline.now)

        return Scene(minute, f"{gpu} has Xid {code}", happen)

    yield xid(18, 79)
    yield from _spell(card, "is_lost", 18, 28, f"{gpu} is lost", f"{gpu} is back")
    yield xid(39, 48)
    yield from _spell(
        card, "has_bad_row", 39, 45, f"{gpu} has a bad row of memory", f"{gpu} is reset"
    )
    yield from _spell(
        card,
        "remap_has_failed",
        41,
        45,
        f"{gpu} cannot replace its bad row of memory",
        f"{gpu} is repaired",
    )
