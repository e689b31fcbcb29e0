"""Prints docs/published.md: published results, and what perfd makes of their shapes and speeds."""

import json
from pathlib import Path

from perfd.flops import from_config

ROWS = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))
INTRODUCTION = """\
# Published results

<!-- Generated from tests/flops/published.jsonl by `make docs`. -->

Each row has a published training result, and what [`perfd.flops`](flops.md) gives for the same
model, length and throughput. The figures are MFU, or else TFLOP/s for each device. The sources
measured the throughput, and perfd only recomputes the figure.

A row sets only the attention convention that reproduces its source. The tolerance allows for the
source's rounding. If a source names only the model, the row uses that model's well-known shape.
PaLM is written as a llama, which has the same matmuls.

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
