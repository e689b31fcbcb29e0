"""Formats the report of `perfd flops` as a table."""

from collections.abc import Callable
from typing import Any

from perfd.protocol import printable

_INPUTS = {
    "tokens": "documents of {:,} tokens",
    "image_size": "images of {0:,} x {0:,} pixels",
    "audio_frames": "audio of {:,} frames",
    "target_tokens": "targets of {:,} tokens",
}


def as_text(report: dict[str, Any]) -> str:
    names = [name for name in ("causal", "full") if report[name]]
    figures, peak = [report[name] for name in names], report["peak"]
    first = figures[0]
    per = "sample" if first["flops_per_token"] is None else "token"
    unit, scale = ("GFLOPs", 1e9) if first[f"flops_per_{per}"] >= 1e9 else ("MFLOPs", 1e6)

    def row(title: str, cell: Callable[[dict[str, Any]], str]) -> str:
        return f"{title:<26}" + "".join(f"{cell(each):>12}" for each in figures)

    def amount(title: str, key: str, parts: bool = False) -> str:
        return row(title, lambda f: f"{(f['parts'] if parts else f)[key] / scale:,.3f}")

    inputs = " and ".join(_INPUTS[name].format(size) for name, size in report["sample"].items())
    lines = [
        f"{report['model_type']}: training, on {inputs}",
        f"{f'{unit} per {per}':<26}" + "".join(f"{name:>12}" for name in names),
        *(amount(f"  {part.replace('_', ' ')}", part, True) for part in first["parts"] or ()),
        amount("  model", f"flops_per_{per}"),
    ]
    if recomputes := first["recompute_flops_per_token"]:
        lines.append(amount("  recomputed, on top", "recompute_flops_per_token"))
    if per == "token" and list(report["sample"]) != ["tokens"]:
        lines.append(row("GFLOPs per sample", lambda f: f"{f['flops_per_sample'] / 1e9:,.3f}"))
    if first["flops_per_second_per_device"]:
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
        lines.append(
            f"MFU is relative to a peak of {peak['flops_per_second'] / 1e12:g} TFLOP/s ({basis})"
        )
    if report["flops_source"] == "counted":
        lines.append(f"FLOPs counted by running {report['architecture']} on the meta device")
    else:
        lines.append("FLOPs from a formula")
    return "\n".join(map(printable, lines))
