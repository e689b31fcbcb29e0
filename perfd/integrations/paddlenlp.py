"""Counts PaddleNLP's Trainer, which PaddleMIX uses too.

trainer = Trainer(..., callbacks=[PerfdCallback()])

Importing this module wraps `Trainer.train`, to see the exception that ends a training.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from paddlenlp.trainer import Trainer, TrainerCallback

from perfd.client._session import End
from perfd.integrations import _paddle_models
from perfd.integrations._batch_counts import BatchCounter
from perfd.integrations._guards import guarded
from perfd.integrations._tracking import StepWork, Tracker
from perfd.integrations._trainer_events import TrainerEvents, watch_for_exceptions

__all__ = ["PerfdCallback"]

watch_for_exceptions(Trainer)


class PerfdCallback(TrainerEvents, TrainerCallback):  # type: ignore[misc]
    """Reports a Trainer's work, pauses and waits for data, and adds its rates to the logs.

    It takes the arguments of `perfd.client.init`, among them `warmup_steps`, and `work`: a function
    from a batch to a dict of `report`'s arguments, for a model that perfd cannot count.

    The logs get `mfu` and `hfu`, from 0 to 1, `hardware_tflops_per_card`,
    `tokens_per_second_per_card` (with padding), `effective_tokens_per_second_per_card` (without)
    and `save_seconds`. Each rank's totals are saved in `checkpoint-N/perfd_state_RANK.json`.
    `help(perfd.integrations)` has the rules for all callbacks.
    """

    _batches: BatchCounter
    _end_wait: End | None = None
    _save_seconds: float | None = None

    def _start(self, trainer: Any, args: Any, state: Any, kwargs: dict[str, Any]) -> Tracker:
        model, shards = kwargs["model"], 1
        if getattr(args, "split_inputs_sequence_dim", True):
            degrees = ("sep_parallel_degree", "context_parallel_degree")
            shards = max(1, *(getattr(args, name, 1) for name in degrees))
        found = {
            **_paddle_models.hardware_of(args),
            "shared_by": max(args.world_size // args.dataset_world_size // shards, 1),
            "total_steps": state.max_steps if 0 < state.max_steps < 2**53 else None,
        }
        tracker = Tracker(self._request, found)
        if tracker.is_disabled:
            return tracker

        pad_id = getattr(kwargs.get("tokenizer"), "pad_token_id", None)
        self._batches = BatchCounter(tracker, self._request.work)
        self._batches.learn(partial(_paddle_models.costs_of, model, args), pad_id, shards)
        tracker.session.use_device(_paddle_models.allocator_bytes, _paddle_models.events())
        tracker.patches.wrap(trainer, "training_step", partial(self._train, model))
        tracker.patches.wrap(trainer, "_maybe_log_save_evaluate", self._then_wait)
        tracker.patches.wrap(trainer, "_save_checkpoint", self._time_save)
        return tracker

    def _stop(self, *, is_finished: bool) -> None:
        self._stop_waiting()
        super()._stop(is_finished=is_finished)

    def _take(self) -> StepWork:
        return self._batches.take()

    def _train(self, model: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Here a batch is still on the host, and those that a resume skips never come.
        self._count(model, args[1] if len(args) > 1 else kwargs.get("inputs"))
        return step(*args, **kwargs)

    @guarded
    def _count(self, model: Any, batch: Any) -> None:
        if self._request.work is None and _paddle_models.has_placeholders(model, batch):
            self._batches.count_tokens_with(
                partial(_paddle_models.tokens_with_images, model), batch
            )
        else:
            self._batches.count(batch)

    def _time_save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began_at = time.monotonic()
        result = save(*args, **kwargs)
        self._save_seconds = time.monotonic() - began_at
        return result

    def _logs(self, tracker: Tracker) -> dict[str, float]:
        figures = tracker.figures()
        effective, padding = map(figures.get, ("tokens_per_second_per_device", "padding_ratio"))
        hfu, peak = map(figures.get, ("hfu_ratio", "device_peak_flops_per_second"))
        logs = {
            "mfu": figures.get("mfu_ratio"),
            "hfu": hfu,
            "effective_tokens_per_second_per_card": effective,
            "tokens_per_second_per_card": effective and effective / (1 - (padding or 0)),
            "hardware_tflops_per_card": hfu and peak and hfu * peak / 1e12,
            "save_seconds": self._save_seconds,
        }
        self._save_seconds = None
        return {name: value for name, value in logs.items() if value is not None}

    # A wait for data runs from the last thing that the loop does with a batch to the next one.

    def _then_wait(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._wait()
        return result

    @guarded
    def _wait(self, *_: Any, **__: Any) -> None:
        if self._tracker and self._end_wait is None:
            self._end_wait = self._tracker.session.begin_pause("data")

    @guarded
    def _stop_waiting(self, *_: Any, **__: Any) -> None:
        end, self._end_wait = self._end_wait, None
        if end:
            end()

    on_epoch_begin = on_substep_end = _wait
    on_load_data_end = on_step_begin = on_epoch_end = _stop_waiting
