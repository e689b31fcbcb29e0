"""Prints docs/published.md: published results, and what perfd makes of their shapes and speeds."""

import json
from pathlib import Path

from perfd.flops import from_config

ROWS = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))
INTRODUCTION = """\
# Published results

<!-- Generated from tests/flops/published.jsonl by `make docs`. -->

Each row is a published training result, beside what [`perfd.flops`](flops.md) gives for the same
shape, length and throughput. The figures are MFU, or else TFLOP/s per device. The attention
convention is the one that reproduces the source, and nothing else is set for a row. The tolerance
allows for the source's rounding. Where a source names only the model, its well-known shape was
filled in, and PaLM is written as a llama, which has the same matmuls. These are the sources'
measurements, not perfd's.

| Result | Length | Devices | Attention | Published | perfd | Off by | Tolerance | Source |
|---|--:|---|---|--:|--:|--:|--:|---|
"""


def recomputed(row):
    per_token = from_config(row["config"], row["attention"]).per_token(row["seq_len"])
    tflops = per_token * row["tokens_per_second"] / row["devices"] / 1e12
    return {"mfu": tflops / row["peak_tflops"], "tflops_per_device": tflops}


def markdown():
    lines = []
    for row in ROWS:
        key, theirs = next(iter(row["published"].items()))
        ours = recomputed(row)[key]
        shown = (f"{100 * theirs:.4g}%", f"{ours:.2%}") if key == "mfu" else (theirs, f"{ours:.1f}")
        cells = (
            *(row["id"], f"{row['seq_len']:,}", f"{row['devices']:,} {row['device']}"),
            *(row["attention"], *shown, f"{ours / theirs - 1:+.2%}", f"{row['tolerance']:.1%}"),
            row["source"],
        )
        lines.append(f"| {' | '.join(map(str, cells))} |\n")
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
