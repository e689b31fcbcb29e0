"""For Hugging Face's Trainer, and those built on it: TRL's, ms-swift's and LLaMA-Factory's.

trainer = Trainer(..., callbacks=[PerfdCallback()])    # or attach(trainer)
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from perfd.integrations._counting import WorkOf
from perfd.integrations._forward import ForwardWatch
from perfd.integrations._guards import guarded
from perfd.integrations._torch_models import costs_of, hardware_of, pad_id_of
from perfd.integrations._tracking import Tracker
from perfd.integrations._trainer_events import TrainerEvents

__all__ = ["PerfdCallback", "attach"]


class PerfdCallback(TrainerEvents, TrainerCallback):  # type: ignore[misc]
    """Reports a Trainer's work, pauses and waits for data, and adds MFU to its logs.

    It takes the arguments of `perfd.client.init`, and `work`: a function from the model's inputs
    to a dict of `report`'s arguments, for a model that perfd cannot count.
    """

    _watch: ForwardWatch
    _timed: tuple[Any, Any] = (None, None)  # this epoch's iterator, and its stand-in
    _fetched: list[Any]  # this step's batches, in case the model is not called as a module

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

        tracker.learn(partial(costs_of, model), _pad_id(model, kwargs), _degree(trainer, "sp"))
        called = getattr(trainer, "model_wrapped", model)
        self._watch, self._fetched = ForwardWatch(called, tracker, counts=cutting == 1), []
        fetch = partial(self._fetch, tracker, cutting > 1)
        tracker.patches.wrap(trainer, "get_batch_samples", fetch)
        return tracker

    def _stop(self, *, is_finished: bool) -> None:
        if self._tracker:
            self._watch.stop()
            self._fetched, self._timed = [], (None, None)
        super()._stop(is_finished=is_finished)

    def _fetch(
        self, tracker: Tracker, counts: bool, fetch: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Only next() is timed: the rest of this call holds an all-gather."""
        if args:
            batches, timed = self._timed
            if args[0] is not batches:
                self._timed = _, timed = args[0], tracker.session.timed(args[0])
            args = (timed, *args[1:])
        result = fetch(*args, **kwargs)
        self._keep(tracker, result, counts)
        return result

    @guarded
    def _keep(self, tracker: Tracker, result: Any, counts: bool) -> None:
        self._fetched = [] if counts else result[0]
        for batch in result[0] if counts else ():
            tracker.count(batch)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._tracker:
            self._watch.start()

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if tracker := self._tracker:
            self._watch.stop()
            fetched, self._fetched = self._fetched, []
            for batch in () if tracker.has_counted else fetched:
                tracker.count(batch)
            tracker.end_step(state.global_step)


def attach(
    trainer: Any, run: str | None = None, *, work: WorkOf | None = None, **options: Any
) -> PerfdCallback:
    """Add a PerfdCallback with these arguments to a Trainer, in place of any that it has."""
    callback = PerfdCallback(run, work=work, **options)
    handler = trainer.callback_handler
    others = [each for each in handler.callbacks if not isinstance(each, PerfdCallback)]
    earlier = [each for each in handler.callbacks if isinstance(each, PerfdCallback)]
    if earlier and not (work or callback._request.options):
        return earlier[0]
    handler.callbacks = [callback, *others]
    return callback


def _degree(trainer: Any, kind: str) -> int:
    return int(getattr(trainer, f"get_{kind}_size", lambda: 1)() or 1)


def _autocast(trainer: Any, args: Any) -> str | None:
    mixed = getattr(getattr(trainer, "accelerator", None), "mixed_precision", None)
    if mixed in ("fp8", "bf16", "fp16"):
        return str(mixed)
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def _pad_id(model: Any, kwargs: dict[str, Any]) -> int | None:
    processor = kwargs.get("processing_class") or kwargs.get("tokenizer")
    pad_id = getattr(getattr(processor, "tokenizer", processor), "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) else pad_id_of(model)
