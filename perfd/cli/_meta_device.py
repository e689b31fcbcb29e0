"""Counts a model that has no formula, by running transformers' code for it on the meta device.

Tensors there have shapes and no values, so a model of any size needs little memory.
"""

import contextlib
import copy
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from perfd import flops
from perfd.cli._messages import CommandError
from perfd.flops._config import Config

# The first of these kinds that transformers has for a config is built, if it names no class.
_LM_KINDS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")
_IMAGE_KINDS = ("ZERO_SHOT_IMAGE_CLASSIFICATION", "IMAGE_CLASSIFICATION")
# They change no matmul's size. Some name kernels, which transformers would fetch.
_LEFT_OUT = (
    *("auto_map", "quantization_config", "gradient_checkpointing", "return_dict"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "_experts_implementation_internal"),
)
_LONGEST_CAUSE = 200


class Count(NamedTuple):
    flops: int  # of the forward and the backward pass of one sample
    architecture: str
    sample: dict[str, int]  # the size of each of its inputs


def count_sample(
    config: Config,
    reason: str,
    seq_len: int | None,
    target_len: int | None,
    image_size: int | None,
    *,
    lm_head: bool | None,
) -> Count:
    """Count one training step on one sample. `reason` says why there is no formula."""
    with _offline_transformers(reason) as (torch, transformers):
        if config.text("model_type") not in transformers.CONFIG_MAPPING:
            raise CommandError(
                f"{reason}, and transformers {transformers.__version__} does not have this model. "
                "Upgrade transformers, or count a step with perfd.flops.count(step_fn). perfd "
                "never runs code that comes with a model"
            )
        if config.get("auto_map") and config.text("model_type") in flops.MODEL_TYPES:
            raise CommandError(f"{reason}. Its own code may differ from transformers' (auto_map)")
        try:
            model = _build(torch, transformers, config, lm_head)
            sample = _sample(model, seq_len, target_len, image_size)
            total = _count(torch, model, sample)
        except CommandError:
            raise
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE]
            raise CommandError(
                f"{reason}, and it does not run on the meta device ({cause}). Count a real step "
                "with perfd.flops.count(step_fn)"
            ) from None
    return Count(int(total), type(model).__name__, sample)


@contextlib.contextmanager
def _offline_transformers(reason: str) -> Iterator[tuple[Any, Any]]:
    """Import torch and transformers. Some configs name a backbone, which must not be fetched."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if "transformers" not in sys.modules:  # it imports kernels from the Hub, if this is installed
        sys.modules.setdefault("kernels", cast(Any, None))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        except ImportError as error:
            raise CommandError(
                f"{reason}. To count it, perfd needs torch and transformers ({error}): "
                "pip install torch transformers"
            ) from None
        # The library reads the variable only once, when it is first imported.
        vars(importlib.import_module("huggingface_hub.constants"))["HF_HUB_OFFLINE"] = True
        yield torch, transformers


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in values.items()
        if key not in _LEFT_OUT
    }


def _build(torch: Any, transformers: Any, config: Config, lm_head: bool | None) -> Any:
    settings = transformers.CONFIG_MAPPING[config.text("model_type")].from_dict(
        _plain(config.to_dict())
    )
    kind = _model_class(transformers, settings, config.texts("architectures"), lm_head)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    if getattr(kind, "_can_set_experts_implementation", bool)():
        options["experts_implementation"] = "batched_mm"  # the others read the router's choice
    with torch.device("meta"):
        model = kind._from_config(settings, **options)
    # In training mode, LayerDrop would skip layers at random. Some weights are made on the CPU.
    return model.to("meta").eval()


def _model_class(transformers: Any, settings: Any, names: list[str], lm_head: bool | None) -> Any:
    """Return the class that the config names, or else the usual one for training this model."""
    if names and lm_head is None:
        named = getattr(transformers, names[0], None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            raise CommandError(
                f"transformers has no class {names[0]!r:.60}, which the config names in "
                "`architectures`. Use --lm-head or --no-lm-head to choose a class that "
                "transformers has"
            )
        return named
    kinds = [kind for kind in _LM_KINDS if kind != "MASKED_LM" or not _is_decoder(settings)]
    kinds += ["IMAGE_TEXT_TO_TEXT", *(() if lm_head else _IMAGE_KINDS)]
    mappings = [] if lm_head is False else [f"MODEL_FOR_{kind}_MAPPING" for kind in kinds]
    for name in mappings if lm_head else [*mappings, "MODEL_MAPPING"]:
        if type(settings) in (mapping := getattr(transformers, name)):
            found = mapping[type(settings)]
            return found[0] if isinstance(found, tuple | list) else found
    raise CommandError(
        f"transformers has no {settings.model_type} model{' with an LM head' * bool(lm_head)}"
    )


def _is_decoder(settings: Any) -> bool:
    return bool(getattr(settings, "is_decoder", False))


def _sample(
    model: Any, seq_len: int | None, target_len: int | None, image_size: int | None
) -> dict[str, int]:
    """Return the size of each input that the model takes. Raise if a flag is missing or unused."""
    settings, name, main = model.config, type(model).__name__, model.main_input_name
    arguments = inspect.signature(model.forward).parameters
    has_text, has_target = main == "input_ids", "decoder_input_ids" in arguments
    # A model like CLIP needs both inputs. One that generates text also trains without images.
    has_images = main == "pixel_values" or (has_text and "return_loss" in arguments)
    has_audio = main == "input_features" and settings.model_type == "whisper"
    if not (has_text or has_images or has_audio):
        raise CommandError(
            f"perfd cannot create the input {main} for {name}. Count a real step with "
            "perfd.flops.count(step_fn)"
        )
    has_text |= has_images and not has_target and "input_ids" in arguments
    given = {"--seq-len": seq_len, "--target-len": target_len, "--image-size": image_size}
    for flag, is_used in zip(given, (has_text or has_target, has_target, has_images), strict=True):
        if given[flag] and not is_used:
            raise CommandError(f"{name} has no such input: leave out {flag}")
    sample = {}
    if has_text:
        sample["tokens"] = _needed(seq_len, name, "--seq-len")
    if has_images:
        size = image_size or getattr(_vision(settings), "image_size", None)
        if isinstance(size, list | tuple):
            size = size[0] if len(set(size)) == 1 else None
        sample["image_size"] = _needed(size, name, "--image-size")
    if has_audio:  # Whisper pads all audio to this length
        sample["audio_frames"] = 2 * settings.max_source_positions
    if has_target:
        sample["target_tokens"] = _needed(target_len or seq_len, name, "--seq-len")
    return sample


def _needed(size: int | None, name: str, flag: str) -> int:
    if not size:
        raise CommandError(f"{name} needs {flag}")
    return size


def _vision(settings: Any) -> Any:
    return getattr(settings, "vision_config", None) or getattr(settings, "encoder", settings)


def _count(torch: Any, model: Any, sample: dict[str, int]) -> int:
    def step() -> None:
        _loss(torch, model(**_inputs(torch, model, sample))).backward()

    try:
        return flops.count(step)
    except RuntimeError:
        # Some models look at a mask's values, unless the tensors are fake ones. Those are slower.
        fakes = importlib.import_module("torch._subclasses.fake_tensor")
        with fakes.FakeTensorMode(allow_non_fake_inputs=True):
            return flops.count(step)


def _inputs(torch: Any, model: Any, sample: dict[str, int]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    with torch.device("meta"):
        for name, key in (("input_ids", "tokens"), ("decoder_input_ids", "target_tokens")):
            if key in sample:
                inputs[name] = torch.zeros(1, sample[key], dtype=torch.long)
        if side := sample.get("image_size"):
            channels = getattr(_vision(model.config), "num_channels", 3)
            inputs["pixel_values"] = torch.zeros(1, channels, side, side)
        if frames := sample.get("audio_frames"):
            inputs["input_features"] = torch.zeros(1, model.config.num_mel_bins, frames)
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = True  # without a cache, transformers reads the positions' values
    return inputs


def _loss(torch: Any, output: Any) -> Any:
    """Return a number that depends on what a real loss would: the logits, or the last state."""
    tensors = {k: v for k, v in output.items() if torch.is_tensor(v) and v.requires_grad}
    logits = [value for key, value in tensors.items() if "logits" in key or key == "pred_boxes"]
    return sum(value.sum() for value in logits or tensors.values())
