"""Tells a plain loop what Accelerate and DeepSpeed know: steps, degrees, precision, checkpoints."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfd.integrations._torch import brackets, hooks, watching
from perfd.integrations._torch.loop import Loop
from perfd.integrations._torch.untraced import untraced
from perfd.integrations._tracking import read_state


def watch_accelerate(module: Any) -> None:
    hooks.wrap(module.Accelerator, "prepare", _prepare)
    hooks.wrap(module.Accelerator, "save_state", _save_state)
    hooks.wrap(module.Accelerator, "load_state", _load_state)


def watch_deepspeed(module: Any) -> None:
    engine = module.DeepSpeedEngine
    hooks.wrap(engine, "__init__", _create_engine)
    hooks.wrap(engine, "step", _step_engine)
    hooks.wrap(engine, "save_checkpoint", _save_checkpoint)
    hooks.wrap(engine, "load_checkpoint", _load_checkpoint)


def learn_from(model: Any) -> None:
    """Take note of an engine that was made before perfd was attached."""
    if "DeepSpeedEngine" in {kind.__name__ for kind in type(model).__mro__}:
        _learn_from_deepspeed(model)


def _prepare(prepare: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    result = prepare(accelerator, *args, **kwargs)
    untraced(_learn_from_accelerate, accelerator)
    return result


def _learn_from_accelerate(accelerator: Any) -> None:
    if (loop := watching.active()) is None:
        return
    if accelerator.mixed_precision in ("fp8", "bf16", "fp16"):
        loop.autocast = str(accelerator.mixed_precision)
    if config := getattr(accelerator, "parallelism_config", None):
        loop.shared_by = config.tp_size
        loop.cuts_rows = config.cp_size * getattr(config, "sp_size", 1) > 1


def _save_state(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    folder = watching.saving(save, *args, **kwargs)
    untraced(_save_into, folder)
    return folder


def _load_state(load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(accelerator, *args, **kwargs)
    untraced(_resume_from, args[0] if args else kwargs.get("input_dir"), None)
    return result


def _create_engine(create: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    create(engine, *args, **kwargs)
    untraced(_learn_from_deepspeed, engine)


def _learn_from_deepspeed(engine: Any) -> None:
    if (loop := watching.begin()) is None:
        return
    if "PipelineEngine" in {kind.__name__ for kind in type(engine).__mro__}:
        loop.stop("perfd does not support DeepSpeed's pipelines. Call perfd.client.report()")
        loop.speak()
        return
    # ZeRO calls torch's optimizer once for each group of parameters.
    loop.follows_optimizers = False
    loop.probe.subjects.wrappers.add(engine)
    if (tensor := getattr(engine, "autotp_size", int)()) > 1:
        loop.shared_by = tensor
    loop.cuts_rows |= getattr(engine, "sequence_parallel_size", 1) > 1


def _step_engine(step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    before = getattr(engine, "global_steps", None)
    result = brackets.optimizing(step, engine, *args, **kwargs)
    untraced(_end_step, engine, before)
    return result


def _end_step(engine: Any, before: int) -> None:
    """A GAN's engines report under the number of the one that is ahead."""
    if (loop := watching.active()) and loop.follows_optimizers:
        _learn_from_deepspeed(engine)
    if loop and engine.global_steps != before and loop.probe.has_backward:
        loop.step = max(loop.step, engine.global_steps)
        loop.end_step(loop.step)


def _save_checkpoint(save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    result = watching.saving(save, engine, *args, **kwargs)
    untraced(_save_with_engine, engine, dict(zip(("save_dir", "tag"), args, strict=False)) | kwargs)
    return result


def _save_with_engine(engine: Any, given: dict[str, Any]) -> None:
    tag = given.get("tag")
    _save_into(
        Path(given["save_dir"], f"global_step{engine.global_steps}" if tag is None else str(tag))
    )


def _load_checkpoint(load: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(engine, *args, **kwargs)
    untraced(_resume_with_engine, engine, result)
    return result


def _resume_with_engine(engine: Any, result: Any) -> None:
    if result[0] and engine.global_steps:
        _resume_from(Path(result[0]).parent, engine.global_steps)


def _save_into(folder: Any) -> None:
    if folder and (loop := watching.active()) and loop.tracker:
        loop.tracker.save(Path(folder))


def _resume_from(folder: Any, step: int | None) -> None:
    """Load perfd's state when the run starts. A later load only goes back to the best weights."""
    loop: Loop | None = watching.active()
    if loop is None or loop.tracker is not None or loop.resumed is not None:
        return
    loop.resumed = read_state(
        Path(folder) if folder else None, int(os.environ.get("RANK") or 0), step
    )
    state = loop.resumed.state
    if isinstance(state, dict) and isinstance(saved := state.get("step"), int):
        loop.step = saved
