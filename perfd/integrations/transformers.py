"""Counts Hugging Face's Trainer, and the trainers of TRL, ms-swift and LLaMA-Factory.

trainer = Trainer(..., callbacks=[PerfdCallback()])    # or attach(trainer)

Importing this module wraps `Trainer.train`, to see the exception that ends a training.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from perfd.integrations._counting import WorkOf
from perfd.integrations._guards import guarded
from perfd.integrations._torch.formula import Setting
from perfd.integrations._torch.models import hardware_of, pad_id_of
from perfd.integrations._torch.probe import Probe
from perfd.integrations._tracking import StepWork, Tracker
from perfd.integrations._trainer_events import TrainerEvents, watch_for_exceptions
from perfd.integrations._trl import name_phases

__all__ = ["PerfdCallback", "attach"]

watch_for_exceptions(Trainer)

_CUT_IN_PLACE = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")


class PerfdCallback(TrainerEvents, TrainerCallback):  # type: ignore[misc]
    """Reports a Trainer's work, pauses and waits for data, and adds MFU to its logs.

    It takes the arguments of `perfd.client.init`, and `work`: a function from the model's inputs
    to a dict of `report`'s arguments, for a model that perfd cannot count.

    The logs get `mfu`, from 0 to 1, and `tokens_per_second_per_device`. Each rank's totals are
    saved in `checkpoint-N/perfd_state_RANK.json`. `help(perfd.integrations)` has the rules for all
    callbacks.
    """

    _probe: Probe
    _timed: tuple[Any, Any] = (None, None)  # this epoch's iterator, and its stand-in
    _fetched: list[Any]  # this step's batches, in case no call shows what the model runs

    def _start(self, trainer: Any, args: Any, state: Any, kwargs: dict[str, Any]) -> Tracker:
        model = kwargs["model"]
        found = hardware_of(model, args.device, _autocast(trainer, args))
        if args.n_gpu > 1:  # DataParallel
            found["devices"] = args.n_gpu
        # These ranks fetch the same rows, and cut them up before the model sees them.
        swifts = getattr(getattr(trainer, "template", None), "sequence_parallel_size", 1)
        cutting = _degree(trainer, "cp") * (swifts if isinstance(swifts, int) else 1)
        found["shared_by"] = _degree(trainer, "tp") * cutting
        found["total_steps"] = state.max_steps if 0 < state.max_steps < 2**53 else None
        tracker = Tracker(self._request, found)
        if tracker.is_disabled:
            return tracker

        attention, shards = tracker.session.options.attention, _degree(trainer, "sp")
        setting = Setting(attention, _pad_id(model, kwargs), shards, cutting > 1, type(trainer))
        self._probe, self._fetched = Probe(model, setting, self._request.work), []
        self._probe.report_to(tracker)
        self._probe.start()
        self._probe.is_listening = False
        fetch = partial(self._fetch, tracker, cutting > 1)
        tracker.patches.wrap(trainer, "get_batch_samples", fetch)
        name_phases(trainer, tracker)
        return tracker

    def _stop(self, *, is_finished: bool) -> None:
        if self._tracker:
            self._probe.stop()
            self._fetched, self._timed = [], (None, None)
        super()._stop(is_finished=is_finished)

    def _leave(self, error: BaseException) -> None:
        if self._tracker:
            self._probe.stop()
        super()._leave(error)

    def _fetch(
        self, tracker: Tracker, is_cut: bool, fetch: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Only next() is timed: the rest of this call holds an all-gather."""
        if args:
            batches, timed = self._timed
            if args[0] is not batches:
                self._timed = _, timed = args[0], tracker.session.timed(args[0])
            args = (timed, *args[1:])
        result = fetch(*args, **kwargs)
        self._keep(result, is_cut)
        return result

    @guarded
    def _keep(self, result: Any, is_cut: bool) -> None:
        self._fetched = [_copy_of(batch) for batch in result[0]] if is_cut else result[0]

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._tracker:
            self._probe.is_listening = True

    def _take(self) -> StepWork:
        fetched, self._fetched = self._fetched, []
        self._probe.is_listening = False  # a callback may run the model between steps
        self._probe.close(fetched)
        return self._probe.take()


def attach(
    trainer: Any, run: str | None = None, *, work: WorkOf | None = None, **options: Any
) -> PerfdCallback:
    """Add a PerfdCallback with these arguments to a Trainer. It replaces an earlier one."""
    callback = PerfdCallback(run, work=work, **options)
    handler = trainer.callback_handler
    others = [each for each in handler.callbacks if not isinstance(each, PerfdCallback)]
    earlier = [each for each in handler.callbacks if isinstance(each, PerfdCallback)]
    if earlier and not (work or callback._request.options):
        return earlier[0]
    handler.callbacks = [callback, *others]
    return callback


def _degree(trainer: Any, kind: str) -> int:
    """Return the degree of tensor ("tp"), context ("cp") or sequence ("sp") parallelism."""
    config = getattr(getattr(trainer, "accelerator", None), "parallelism_config", None)
    degrees = [getattr(config, f"{kind}_size", None)]
    if hasattr(trainer, f"get_{kind}_size"):
        degrees.append(getattr(trainer, f"get_{kind}_size")())
    elif kind == "tp" and trainer is not None:
        # transformers 4.51 has it in the arguments, and 4.52 in the model.
        degrees += [getattr(each, "tp_size", None) for each in (trainer.args, trainer.model)]
        deepspeed = getattr(getattr(trainer.args, "hf_deepspeed_config", None), "config", {})
        degrees.append(deepspeed.get("tensor_parallel", {}).get("autotp_size"))
    return max(int(degree or 1) for degree in degrees)


def _copy_of(batch: Any) -> Any:
    """Copy a batch's ids, labels, mask and positions. Context parallelism cuts them in place."""
    if not isinstance(batch, Mapping):
        return batch
    tensors = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
    return {**batch, **{name: tensors[name].clone() for name in tensors.keys() & _CUT_IN_PLACE}}


def _autocast(trainer: Any, args: Any) -> str | None:
    mixed = getattr(getattr(trainer, "accelerator", None), "mixed_precision", None)
    if mixed in ("fp8", "bf16", "fp16"):
        return str(mixed)
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def _pad_id(model: Any, kwargs: dict[str, Any]) -> int | None:
    processor = kwargs.get("processing_class") or kwargs.get("tokenizer")
    pad_id = getattr(getattr(processor, "tokenizer", processor), "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) else pad_id_of(model)
