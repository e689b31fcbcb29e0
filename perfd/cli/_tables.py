"""`perfd top`'s tables of ranks and GPUs, and the ways of writing that it shares with them."""

import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Group
from rich.text import Text

from perfd.cli._words import or_dash
from perfd.protocol import printable

Seen = dict[str, Any]

_NAMES, _NARROWEST = ("Run", "Host", "Node", "Trouble"), 7
STATE_STYLES = {
    **dict.fromkeys(("failed", "silent"), "red"),
    **dict.fromkeys(("paused", "starting"), "blue"),
    **dict.fromkeys(("exited", "finished", "cancelled"), "dim"),
    "stalled": "yellow",
    "running": "green",
}


def one_line(*parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def percent(ratio: float | None, decimals: int = 0) -> str:
    return or_dash(lambda value: f"{value:.{decimals}%}", ratio)


def table_title(name: str, shown: int, count: int) -> Text:
    part = f"  the worst {shown:,} of {count:,}" if shown < count else ""
    return Text.assemble("\n", (name, "bold"), (part, "dim"))


def shortened(text: str, width: int) -> str:
    """From the middle: names often differ only in their ends."""
    if cell_len(text) <= width:
        return text
    head = set_cell_size(text, (width - 1) // 2).rstrip()
    return f"{head}~{set_cell_size(text[::-1], width - 1 - cell_len(head)).rstrip()[::-1]}"


def _drop_common_words(cells: Sequence[Text]) -> None:
    """Those that all begin with, but for one that a number follows, as in node-7."""
    names = [cell for cell in cells if cell.plain]
    common = len(commonprefix([cell.plain for cell in names]))  # noqa: RUF071
    if words := re.match(r".{2,}[-_/ ](?=\D)", names[0].plain[: common + 1]):
        for cell in names:
            cell.plain = f"~{cell.plain[words.end() :]}"


def _table(columns: Mapping[str, Sequence[str | Text]], width: int) -> Group:
    """Names give way when the terminal is narrow. Empty columns are left out."""
    cells = {
        title: [Text(title, "dim"), *(Text(c) if isinstance(c, str) else c for c in column)]
        for title, column in columns.items()
        if any(column)
    }

    def measure() -> dict[str, int]:
        return {title: max(cell.cell_len for cell in column) for title, column in cells.items()}

    def is_too_wide(widths: dict[str, int]) -> bool:
        return sum(widths.values()) + 2 * (len(widths) - 1) > width

    names = [title for title in cells if title in _NAMES]
    for title in names:
        if title != "Trouble" and is_too_wide(measure()):
            _drop_common_words(cells[title][1:])
    widths = measure()
    while names and is_too_wide(widths):
        widest = max(names, key=lambda title: widths[title] - 12 * (title == "Trouble"))
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    lines = []
    for row in zip(*cells.values(), strict=True):
        for title, cell in zip(cells, row, strict=True):
            cell.plain = shortened(cell.plain, widths[title])
            cell.align("left" if title in (*_NAMES, "State") else "right", widths[title])
        lines.append(one_line(Text("  ").join(row)))
        lines[-1].rstrip()
    return Group(*lines)


def rank_table(rows: list[tuple[int, Seen, Seen]], seen: Seen, width: int) -> Group:
    ranks = [rank for _, _, rank in rows]

    def ratios(values: list[float | None]) -> list[str | Text]:
        return [percent(value) if any(values) else "" for value in values]

    is_alone = len(seen["runs"]) == 1
    columns: dict[str, list[str | Text]] = {
        "Run": ["" if is_alone else printable(run["run"]) for _, run, _ in rows],
        "Rank": [str(rank["rank"]) for rank in ranks],
        "Stage": [str(n) if (n := r.get("pipeline_stage")) is not None else "" for r in ranks],
        "Host": [printable(rank["host"]) for rank in ranks],
        "State": [Text(rank["state"], STATE_STYLES[rank["state"]]) for rank in ranks],
        "Step": [or_dash(str, rank["step"]) if is_alone else "" for rank in ranks],
        "s/FLOP": ratios([rank["seconds_per_flop_to_median_ratio"] for rank in ranks]),
        "Data": ratios([rank["recent"]["data_ratio"] for rank in ranks]),
        "Comm": ratios([(rank["phase_ratio"] or {}).get("communication") for rank in ranks]),
        "Trouble": [Text(", ".join(r["findings"]).replace("_", " "), "yellow") for r in ranks],
    }
    return _table(columns, width)


def gpu_table(gpus: list[Seen], seen: Seen, width: int) -> Group:
    def amounts(key: str, unit: str, size: float = 1) -> list[str | Text]:
        return [or_dash(lambda value: f"{value / size:.0f} {unit}", gpu[key]) for gpu in gpus]

    def node(url: str) -> str:
        return url.partition("://")[2].removesuffix(":9473") if len(seen["daemons"]) > 1 else ""

    styles = ("", "yellow", "red")
    columns: dict[str, list[str | Text]] = {
        "Node": [node(gpu["daemon"]) for gpu in gpus],
        "GPU": [str(gpu["index"]) for gpu in gpus],
        "Run": [printable(", ".join(gpu["runs"])) for gpu in gpus],
        "Busy": [percent(gpu["utilization_ratio"]) for gpu in gpus],
        "Memory": amounts("memory_used_bytes", "GiB", 2**30),
        "Power": amounts("power_watts", "W"),
        "Heat": amounts("temperature_celsius", "C"),
        "Trouble": [Text(", ".join(gpu["trouble"]), styles[gpu["severity"]]) for gpu in gpus],
    }
    return _table(columns, width)
