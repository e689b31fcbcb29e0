"""Print a model's training FLOPs, and compute the MFU for a given throughput."""

import argparse
import json
from typing import Any, get_args

from perfd import flops
from perfd.cli._arguments import precision, within
from perfd.cli._flops_table import as_text
from perfd.cli._messages import CommandError, say
from perfd.cli._meta_device import count_sample
from perfd.flops._config import COUNT_INSTEAD, Config, NoFormulaError
from perfd.flops._model import Attention
from perfd.flops._training import FREEZABLE, Recompute
from perfd.protocol import MAX_PEAK_TFLOPS, MAX_RANKS, MIN_PEAK_TFLOPS, Snapshot

_CONVENTIONS: tuple[Attention, ...] = get_args(Attention)
_MOST_SUGGESTIONS = 6
_ONLY_FOR_FORMULAS = ("recompute", "early_stop", "lora", "frozen", "frozen_layers", "mtp")
_ONLY_FOR_COUNTS = ("target_len", "image_size")
_EPILOG = """\
a model without a formula:
  perfd builds it on torch's meta device, and counts one forward and one
  backward pass. That needs torch and transformers, and takes some seconds.
  The class is the one in `architectures`, or else the usual one for training.
  --lm-head chooses the class with an LM head, and --no-lm-head the bare model.

  An encoder-decoder's tokens are its source and its target together. For
  Whisper, --seq-len is the transcript, and for CLIP the caption. An image
  model has no tokens. A vision-language model is counted without images.

  The count has only full attention, and no parts. All weights train, and
  nothing is recomputed. It follows transformers' plain PyTorch code, also for
  linear attention. It fails for a model that needs real values, such as
  Longformer, or other inputs, such as wav2vec 2.0. Then run a real step in
  perfd.flops.count().

keys of --json (in FLOPs and ratios; null for a figure that does not apply):
  version, model_type, seq_len
  flops_source  "formula" or "counted"
  architecture  the class of transformers that was counted
  sample        any of tokens, target_tokens, image_size and audio_frames
  peak          device, precision, flops_per_second, source
  causal, full  parts, flops_per_token, flops_per_sample,
                recompute_flops_per_token, flops_per_second_per_device,
                mfu_ratio, hfu_ratio
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        help="a Hugging Face config.json, or the folder that contains it",
    )
    length = within(1, 1e9, int)
    add(
        "--seq-len",
        type=length,
        metavar="N",
        help="the length of one document, in tokens. It is required, except for an image model",
    )
    add(
        "--target-len",
        type=length,
        metavar="N",
        help="the length of a seq2seq model's target, in tokens (default: --seq-len)",
    )
    add(
        "--image-size",
        type=length,
        metavar="N",
        help="the width and height of an image model's input, in pixels (default: from the config)",
    )
    add("--json", action="store_true", help="print JSON instead of text")

    add = parser.add_argument_group("how the model is trained").add_argument
    add(
        "--recompute",
        choices=get_args(Recompute),
        default="none",
        help="what the backward pass computes again: the attention scores (core_attn), all of "
        "attention (full_attn) or every layer (full). It changes HFU, but not MFU (default: none)",
    )
    add(
        "--early-stop",
        action="store_true",
        help="with --recompute full, stop recomputing each layer early, as torch's checkpointing "
        "does with use_reentrant=False",
    )
    add(
        "--lora",
        metavar="RANK|FILE",
        help="count LoRA training. Give a rank for all linear layers, or an adapter_config.json "
        "(default: no LoRA)",
    )
    add(
        "--frozen",
        choices=FREEZABLE,
        action="append",
        default=[],
        help="count this part of the model as frozen. You can repeat it (default: all parts train)",
    )
    add(
        "--frozen-layers",
        type=int,
        default=0,
        metavar="N",
        help="count the first N layers as frozen (default: 0)",
    )
    add(
        "--mtp",
        type=int,
        default=0,
        metavar="N",
        help="the number of multi-token prediction layers that run (default: 0)",
    )
    add(
        "--lm-head",
        action=argparse.BooleanOptionalAction,
        help="count the LM head, or leave it out (default: from the config)",
    )

    add = parser.add_argument_group("to compute the MFU").add_argument
    speed = within(1e-6, 1e15, float)
    add(
        "--tokens-per-second",
        type=speed,
        metavar="X",
        help="the throughput of the whole job, in tokens per second",
    )
    add(
        "--samples-per-second",
        type=speed,
        metavar="X",
        help="the throughput of the whole job, in samples per second. Use it instead of "
        "--tokens-per-second",
    )
    add(
        "--devices",
        type=within(1, MAX_RANKS, int),
        metavar="N",
        help="the number of devices in the whole job",
    )
    add(
        "--device",
        metavar="NAME",
        help='the device\'s name as the driver spells it, such as "NVIDIA H100 80GB HBM3". perfd '
        "looks up its peak",
    )
    add(
        "--precision",
        type=precision,
        help="divide by the device's peak in this precision (default: bf16, or fp16 on devices "
        "without bf16)",
    )
    add(
        "--peaks",
        metavar="FILE",
        help="read peaks from this TOML file, to add devices or to correct the built-in table",
    )
    add(
        "--peak-tflops",
        type=within(MIN_PEAK_TFLOPS, MAX_PEAK_TFLOPS, float),
        metavar="X",
        help="the dense peak of one device, in TFLOP/s. Use it instead of --device",
    )


def main(arguments: argparse.Namespace) -> int:
    has_device = arguments.device is not None or arguments.peak_tflops is not None
    speed = "--samples-per-second" if arguments.samples_per_second else "--tokens-per-second"
    if arguments.tokens_per_second and arguments.samples_per_second:
        raise CommandError("give --tokens-per-second or --samples-per-second, not both")
    has_speed = bool(arguments.tokens_per_second or arguments.samples_per_second)
    if has_speed != (arguments.devices is not None):
        raise CommandError(f"give both {speed} and --devices, or neither")
    if has_device and arguments.devices is None:
        raise CommandError("an MFU needs --tokens-per-second and --devices")
    if not has_device and (arguments.precision or arguments.peaks):
        raise CommandError("--precision and --peaks need --device")
    peak = _peak(arguments) if has_device else None
    try:
        config = Config.load(arguments.config, "config.json")
        model = flops.from_config(arguments.config)
        reason, has_tower, model_type = "", model.has_vision, model.model_type
    except NoFormulaError as error:
        reason, has_tower = str(error).partition(f". {COUNT_INSTEAD}")[0], False
        if not isinstance(model_type := config.get("model_type"), str):  # so it is Megatron's
            raise CommandError(reason) from None
    except flops.ConfigError as error:
        raise CommandError(str(error)) from None
    found = _counted(arguments, config, reason, peak) if reason else _by_formula(arguments, peak)
    report = {
        "version": 1,
        "model_type": model_type,
        "seq_len": arguments.seq_len,
        "peak": peak,
        **found,
    }
    print(json.dumps(report, indent=2) if arguments.json else as_text(report))
    has_tower |= any(config.get(key) for key in ("vision_config", "audio_config"))
    if has_tower and list(report["sample"]) == ["tokens"]:
        say(
            "these FLOPs cover only the language model. The FLOPs of a vision or audio tower "
            "depend on the images or the audio"
        )
    if ((report["causal"] or report["full"])["mfu_ratio"] or 0) > 1:
        say(
            "an MFU above 100% is impossible. Check that --devices is the number of devices that "
            f"together reach {speed}"
        )
    return 0


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> str:
    """Return the flags among these that the user gave."""
    given = [name for name in names if getattr(arguments, name) not in (None, 0, "none", [])]
    return ", ".join(f"--{name.replace('_', '-')}" for name in given)


def _by_formula(arguments: argparse.Namespace, peak: dict[str, Any] | None) -> dict[str, Any]:
    if flags := _given(arguments, _ONLY_FOR_COUNTS):
        raise CommandError(
            f"perfd counts this model on documents of --seq-len tokens: leave out {flags}"
        )
    if (length := arguments.seq_len) is None:
        raise CommandError("this model needs --seq-len")
    found = {"flops_source": "formula", "architecture": None, "sample": {"tokens": length}}
    for attention in _CONVENTIONS:
        model = _model(arguments, attention)
        again = model.batch([length])["recompute_flops"] / length
        figures = _figures(arguments, peak, length, model.per_token(length), again)
        found[attention] = {"parts": model.by_part(length), **figures}
    return found


def _counted(
    arguments: argparse.Namespace, config: Config, reason: str, peak: dict[str, Any] | None
) -> dict[str, Any]:
    if flags := _given(arguments, _ONLY_FOR_FORMULAS):
        raise CommandError(f"{reason}. Without a formula, perfd cannot apply {flags}")
    sizes = arguments.seq_len, arguments.target_len, arguments.image_size
    count = count_sample(config, reason, *sizes, lm_head=arguments.lm_head)
    tokens = count.sample.get("tokens", 0) + count.sample.get("target_tokens", 0)
    if arguments.tokens_per_second and not tokens:
        raise CommandError(
            "this model has no tokens: give --samples-per-second instead of --tokens-per-second"
        )
    if config.get("auto_map"):
        say(
            "perfd counted the code in transformers, which may differ from the model's own code "
            "(auto_map)"
        )
    figures = _figures(arguments, peak, tokens, count.flops / (tokens or 1), 0.0)
    return {
        "flops_source": "counted",
        "architecture": count.architecture,
        "sample": count.sample,
        "causal": None,
        "full": {"parts": None, **figures},
    }


def _model(arguments: argparse.Namespace, attention: Attention) -> flops.Model:
    lora = arguments.lora
    try:
        return flops.from_config(
            arguments.config,
            attention,
            arguments.recompute,
            early_stop=arguments.early_stop,
            lora=int(lora) if lora is not None and lora.isdecimal() else lora,
            frozen=arguments.frozen,
            frozen_layers=arguments.frozen_layers,
            mtp=arguments.mtp,
            lm_head=arguments.lm_head,
        )
    except ValueError as error:
        raise CommandError(str(error)) from None


def _peak(arguments: argparse.Namespace) -> dict[str, Any]:
    """Find the peak as the daemon would, for a trainer with the same options."""
    from perfd.devices import peaks, rating  # on Python 3.10, these need a dependency

    try:
        in_file = peaks.load_peaks_file(arguments.peaks) if arguments.peaks else {}
    except peaks.PeaksFileError as error:
        raise CommandError(str(error)) from None
    said = Snapshot(
        run="",
        client_id="",
        sequence=0,
        age_seconds=0,
        device_name=arguments.device,
        precision=arguments.precision,
        peak_tflops=arguments.peak_tflops,
    )
    rated = rating.PeakResolver(in_file, boot_id="").resolve(said, gpus=())
    if rated.peak_flops_per_second is None:
        wanted = peaks.name_key(arguments.device)
        names = (name for device in peaks.built_in_data()["devices"] for name in device["names"])
        near = [f'"{name}"' for name in names if wanted in peaks.name_key(name) != wanted]
        hint = f"name one of {', '.join(near[:_MOST_SUGGESTIONS])}, or " if near else ""
        raise CommandError(
            f"no {rated.precision} peak is known for {arguments.device!r}: {hint}give --peak-tflops"
        )
    return {
        "device": rated.device,
        "precision": None if rated.source == "client" else rated.precision,
        "flops_per_second": rated.peak_flops_per_second,
        "source": rated.source,
    }


def _figures(
    arguments: argparse.Namespace,
    peak: dict[str, Any] | None,
    tokens: int,
    per_token: float,
    again: float,
) -> dict[str, Any]:
    """Return one convention's figures. A sample without `tokens` counts as a single one."""
    units = tokens or 1
    pace = arguments.devices and (
        (arguments.tokens_per_second or arguments.samples_per_second * units) / arguments.devices
    )
    return {
        "flops_per_token": per_token if tokens else None,
        "flops_per_sample": per_token * units,
        "recompute_flops_per_token": again if tokens else None,
        "flops_per_second_per_device": pace and per_token * pace,
        "mfu_ratio": peak and per_token * pace / peak["flops_per_second"],
        "hfu_ratio": peak and (per_token + again) * pace / peak["flops_per_second"],
    }
