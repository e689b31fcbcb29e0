"""Print a model's training FLOPs per token, and the MFU that a throughput amounts to."""

import argparse
import json
from collections.abc import Callable
from typing import Any, get_args

from perfd import flops
from perfd.cli._arguments import precision, within
from perfd.cli._messages import CommandError, say
from perfd.flops._model import Attention
from perfd.flops._training import FREEZABLE, Recompute
from perfd.protocol import MAX_PEAK_TFLOPS, MAX_RANKS, MIN_PEAK_TFLOPS, Snapshot, printable

_CONVENTIONS: tuple[Attention, ...] = get_args(Attention)
_MOST_SUGGESTIONS = 6


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a Hugging Face config.json, or its folder")
    add("--seq-len", type=within(1, 1e9, int), required=True, metavar="N", help="of a document")
    add("--json", action="store_true", help="print JSON")

    add = parser.add_argument_group("how it is trained").add_argument
    add("--recompute", choices=get_args(Recompute), default="none")
    add("--early-stop", action="store_true", help="as torch's checkpointing, if not reentrant")
    add("--lora", metavar="RANK|FILE", help="a rank for all linears, or an adapter_config.json")
    add("--frozen", choices=FREEZABLE, action="append", default=[], help="may be repeated")
    add("--frozen-layers", type=int, default=0, metavar="N", help="the first N layers")
    add("--mtp", type=int, default=0, metavar="N", help="multi-token prediction layers")
    add("--lm-head", action=argparse.BooleanOptionalAction, help="default: as the config says")

    add = parser.add_argument_group("for the MFU").add_argument
    add("--tokens-per-second", type=within(1e-6, 1e15, float), metavar="X", help="of the whole job")
    add("--devices", type=within(1, MAX_RANKS, int), metavar="N", help="of the whole job")
    add("--device", metavar="NAME", help='as the driver spells it, such as "NVIDIA H100 80GB HBM3"')
    add("--precision", type=precision, help="default: bf16, or fp16 on devices without it")
    add("--peaks", metavar="FILE", help="a TOML file that adds or corrects peaks")
    add(
        "--peak-tflops",
        type=within(MIN_PEAK_TFLOPS, MAX_PEAK_TFLOPS, float),
        metavar="X",
        help="of one device, in place of --device",
    )


def main(arguments: argparse.Namespace) -> int:
    has_device = arguments.device is not None or arguments.peak_tflops is not None
    if (arguments.tokens_per_second is None) != (arguments.devices is None):
        raise CommandError("--tokens-per-second and --devices go together")
    if has_device and arguments.devices is None:
        raise CommandError("an MFU needs --tokens-per-second and --devices")
    if not has_device and (arguments.precision or arguments.peaks):
        raise CommandError("--precision and --peaks need --device")
    models = {attention: _model(arguments, attention) for attention in _CONVENTIONS}
    peak = _peak(arguments) if has_device else None
    report: dict[str, Any] = {
        "version": 1,
        "model_type": models["full"].model_type,
        "seq_len": arguments.seq_len,
        "peak": peak,
        **{name: _figures(model, arguments, peak) for name, model in models.items()},
    }
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    if models["full"].has_vision:
        say("this is the language model alone: the vision tower's FLOPs depend on the images")
    if (report["causal"]["mfu_ratio"] or 0) > 1:
        say("an MFU above 100% cannot be: is --devices the number behind --tokens-per-second?")
    return 0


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
    """Rated as the daemon would a trainer that said the same."""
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
    model: flops.Model, arguments: argparse.Namespace, peak: dict[str, Any] | None
) -> dict[str, Any]:
    length = arguments.seq_len
    per_token, again = model.per_token(length), model.batch([length])["recompute_flops"] / length
    pace = arguments.devices and arguments.tokens_per_second / arguments.devices
    return {
        "parts": model.by_part(length),
        "flops_per_token": per_token,
        "recompute_flops_per_token": again,
        "flops_per_second_per_device": pace and per_token * pace,
        "mfu_ratio": peak and per_token * pace / peak["flops_per_second"],
        "hfu_ratio": peak and (per_token + again) * pace / peak["flops_per_second"],
    }


def _as_text(report: dict[str, Any]) -> str:
    figures, peak = [report[name] for name in _CONVENTIONS], report["peak"]
    total = figures[0]["flops_per_token"]
    unit, scale = ("GFLOPs", 1e9) if total >= 1e9 else ("MFLOPs", 1e6)

    def row(title: str, cell: Callable[[dict[str, Any]], str]) -> str:
        return f"{title:<26}" + "".join(f"{cell(each):>12}" for each in figures)

    def amount(title: str, key: str, parts: bool = False) -> str:
        return row(title, lambda f: f"{(f['parts'] if parts else f)[key] / scale:,.3f}")

    lines = [
        f"{report['model_type']}: training, on documents of {report['seq_len']:,} tokens",
        f"{unit + ' per token':<26}" + "".join(f"{name:>12}" for name in _CONVENTIONS),
        *(amount(f"  {part.replace('_', ' ')}", part, True) for part in figures[0]["parts"]),
        amount("  model", "flops_per_token"),
    ]
    if recomputes := figures[0]["recompute_flops_per_token"]:
        lines.append(amount("  recomputed, on top", "recompute_flops_per_token"))
    if figures[0]["flops_per_second_per_device"]:
        lines.append(
            row("TFLOP/s per device", lambda f: f"{f['flops_per_second_per_device'] / 1e12:,.4g}")
        )
    if peak:
        lines.append(row("MFU", lambda f: f"{f['mfu_ratio']:.2%}"))
        if recomputes:
            lines.append(row("HFU", lambda f: f"{f['hfu_ratio']:.2%}"))
        basis = (
            "as given"
            if peak["source"] == "client"
            else "{device}, {precision}, {source}".format(**peak)
        )
        lines.append(f"against {peak['flops_per_second'] / 1e12:g} TFLOP/s ({basis})")
    return "\n".join(map(printable, lines))
