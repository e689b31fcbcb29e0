"""Runs `python -m torchtitan.train` with a job of `recipes`, and keeps the test's own record.

rankN.json has the rank's batches, its losses, torchtitan's formula and the test's own clock.
"""

import contextlib
import functools
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.trainers.titan import cuda_stand_ins, recipes
from tests.trainers.titan.recipes import JOB, VERSION

LOADING_SECONDS, STAGE_SECONDS = 0.02, 0.15
seen = {
    "version": VERSION,
    "rows": [],
    "losses": [],
    "step_ends": [],
    "schedules": [],
    "matmul_flops": 0,
}


def around(module, path):
    """Decorate a function that is called in a method's place, with the method as its argument."""
    kind_name, name = path.split(".")
    kind = getattr(importlib.import_module(module), kind_name)
    method = getattr(kind, name)

    def replace(function):
        def replacement(*args, **kwargs):
            return function(method, *args, **kwargs)

        setattr(kind, name, functools.wraps(method)(replacement))

    return replace


def watch_batches():
    place = ("torchtitan.components.dataloader", "ParallelAwareDataloader.__iter__")
    if VERSION == "0.4":
        place = ("torchtitan.components.data.loader", "GrainDataLoader.__iter__")

    @around(*place)
    def iterate(method, loader):
        for batch in method(loader):
            if torch.is_grad_enabled():  # not a validation
                if len(seen["losses"]) + 1 == JOB.fail_at:
                    raise OSError("the disk is gone")
                time.sleep(LOADING_SECONDS)
                seen["replica"] = loader._rank_id
                seen["rows"] += [batch.input.tolist()] if VERSION == "0.4" else rows_of(batch)
            yield batch


def rows_of(batch):
    return batch[0]["input"].tolist()


def watch_the_model():
    module = importlib.import_module("torchtitan.models.llama3")
    kind = module.TransformerModelArgs if VERSION == "0.2" else module.Llama3Model.Config
    formula, models = kind.get_nparams_and_flops, []

    def note(config, model, length):

        seen["flops_per_token"] = [formula(config, model, each)[1] for each in (0, 1)]
        models.append(model)
        return formula(config, model, length)

    kind.get_nparams_and_flops = note
    if not JOB.frozen_layers:
        return

    # Sharding makes new parameters, which train. The checkpoint is loaded after that.
    @around("torchtitan.components.checkpointer.base", "BaseCheckpointManager.load")
    def load(method, *args, **kwargs):
        (model,) = models
        for part in (model.tok_embeddings, *list(model.layers.values())[: JOB.frozen_layers]):
            part.requires_grad_(False)
        return method(*args, **kwargs)


def watch_losses():
    folder = "observability" if VERSION == "0.4" else "components"

    @around(f"torchtitan.{folder}.metrics", "MetricsProcessor.log")
    def log(method, processor, step, loss, *args, **kwargs):
        seen["losses"].append(float(loss))
        seen["step_ends"].append(time.monotonic())
        return method(processor, step, loss, *args, **kwargs)


def watch_the_pipeline():
    """Make each pass of a stage longer, and time the passes and the schedule."""
    pipelining, busy = "torch.distributed.pipelining", []

    def work(seconds, method, *args, **kwargs):
        start = time.monotonic()
        time.sleep(seconds)
        result = method(*args, **kwargs)
        busy.append(time.monotonic() - start)
        return result

    for name in ("forward_one_chunk", "backward_one_chunk"):
        around(f"{pipelining}.stage", f"_PipelineStageBase.{name}")(
            functools.partial(work, STAGE_SECONDS)
        )
    loss = "_PipelineSchedule._maybe_compute_loss"  # since 0.3, it includes the head
    around(f"{pipelining}.schedules", loss)(functools.partial(work, 0))

    @around(f"{pipelining}.schedules", "Schedule1F1B._step_microbatches")
    def step(method, *args, **kwargs):
        busy.clear()
        start = time.monotonic()
        result = method(*args, **kwargs)
        seen["schedules"].append({"start": start, "busy": sum(busy), "end": time.monotonic()})
        return result


class Matmuls(TorchDispatchMode):
    """Counts the FLOPs of matmuls with weights. Attention's are batched, and so are left out."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (
            torch.ops.aten.mm,
            torch.ops.aten.addmm,
            torch.ops.aten.addmm_,
        ):
            seen["matmul_flops"] += 2 * args[-2].numel() * args[-1].shape[1]
        return operator(*args, **(kwargs or {}))


def main():
    sys.argv[1:] = recipes.arguments()  # 0.2 reads them when it is imported
    if not torch.cuda.is_available():
        cuda_stand_ins.install()
    watch_batches()
    watch_the_model()
    watch_losses()
    if JOB.slow_stages:
        watch_the_pipeline()
    if JOB.own_reports:
        importlib.import_module("tests.trainers.titan.own_reports")
    try:
        with Matmuls() if JOB.count_matmuls else contextlib.nullcontext():
            runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)
    finally:
        Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
