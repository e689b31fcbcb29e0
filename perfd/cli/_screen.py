"""Draws what `perfd top` has seen. It formats; every figure is accounting's."""

from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.text import Text

from perfd.accounting._windows.recent_rates import STEP_SECONDS
from perfd.accounting.views import STATES
from perfd.cli._evidence import group_lines, groups_of, headline
from perfd.cli._reader import needs_token
from perfd.cli._tables import (
    STATE_STYLES,
    Seen,
    gpu_table,
    one_line,
    percent,
    rank_table,
    shortened,
    table_title,
)
from perfd.cli._words import duration, figure, or_dash
from perfd.client._transport import tls_fix, why_not_reached
from perfd.protocol import printable

_SPARKS, _ASCII_SPARKS = "▁▂▃▄▅▆▇", "_.-:=+*"
_SPARK_POINTS = 24
_TABLE_LINES = 3  # beside its rows
_MOST_PROBLEMS, _MOST_FINDINGS = 4, 4
# Each use's colour, and its character where there are no colours.
_USES = {
    "model": ("green", "#"),
    "padding": ("gold1", "p"),
    "recompute": ("cyan", "r"),
    "data": ("dark_orange3", "d"),
    "eval": ("magenta", "e"),
    "checkpoint": ("blue", "c"),
    "other": ("medium_purple2", "o"),
    "stalled": ("red", "s"),
    "unused": ("bright_black", "."),
}
_NO_DAEMON = """\
Start a daemon with `perfd serve`, or give the URL of a running one. A daemon
on another node needs --listen 0.0.0.0:9473."""
_NO_RUN = """\
No run is reporting now. `perfd runs` lists the past ones.

Start a PyTorch script with `perfd run -- COMMAND`. In any other loop, add:

    import perfd; perfd.client.report(step, tokens, flops)

If you have done so, run `perfd doctor` where the trainer runs."""


def screen(seen: Seen, console: Console, rows: int | None, height: int | None = None) -> Group:
    """With a `height`, it keeps to that, and lists what fits unless `rows` says how many."""
    parts: list[RenderableType] = list(_header(seen, console, is_live=height is not None))
    # Among equals, each run's worst comes before any run's second worst.
    ranks = [(n, run, rank) for run in seen["runs"] for n, rank in enumerate(run["ranks"])]
    ranks.sort(key=lambda each: (not each[2]["findings"], STATES.index(each[2]["state"]), each[0]))
    gpus, width = seen["gpus"], console.width
    room = None
    if height:  # with some left for the ranks and GPUs that are in trouble
        troubled = (
            sum(bool(r["findings"]) for *_, r in ranks),
            sum(bool(g["trouble"]) for g in gpus),
        )
        kept = sum(_TABLE_LINES + min(count, 2) for count in troubled if count)
        room = height - _lines(console, parts) - min(kept, height // 2)
    if expired := [each["run"] for each in seen["expired_evidence"]]:
        note = f"`perfd stacks` has the evidence of runs that have expired: {', '.join(expired)}"
        parts.append(line := one_line(("? ", "bold blue"), printable(note)))
        room = room and room - _lines(console, [line])
    parts += _runs(seen, console, room)
    left = (height or 0) - _lines(console, parts)

    rank_rows = gpu_rows = rows or 0
    if rows is None:
        rank_rows, gpu_rows = _share_out(left, len(ranks), gpus)
    if ranks and rank_rows:
        parts += [
            table_title("Ranks", rank_rows, len(ranks)),
            rank_table(ranks[:rank_rows], seen, width),
        ]
    if gpus and gpu_rows:
        parts += [table_title("GPUs", gpu_rows, len(gpus)), gpu_table(gpus[:gpu_rows], seen, width)]
    return Group(*parts)


def _share_out(lines: int, ranks: int, gpus: list[Seen]) -> tuple[int, int]:
    """Rows for each table. Where only one fits, a GPU in trouble goes first."""
    left = lines - _TABLE_LINES * (bool(ranks) + bool(gpus))
    if gpus and left < 2:
        alone = max(lines - _TABLE_LINES, 0)
        return (0, alone) if gpus[0]["trouble"] or not ranks else (alone, 0)
    rank_rows = min(ranks, max(left - min(len(gpus), left // 2), 0))
    return rank_rows, max(left - rank_rows, 0)


def _runs(seen: Seen, console: Console, room: int | None) -> list[RenderableType]:
    """Those that the room does not hold in full get a line each."""
    runs = seen["runs"]
    if not runs and any(not daemon["problem"] for daemon in seen["daemons"]):
        text = _NO_RUN if seen["only"] is None else f"No run is named {printable(seen['only'])}."
        return [Text(), Text(text)]
    if room is None:
        return [part for run in runs for part in _run(run, seen, console, None)]

    parts: list[RenderableType] = []
    for number, run in enumerate(runs):
        others = len(runs) - number - 1
        for most in range(_MOST_FINDINGS, 0, -1):
            block = list(_run(run, seen, console, most))
            if fits := _lines(console, block) + (min(others, 3) + 1 if others else 0) <= room:
                break
        if number and not fits:
            rest = runs[number:]
            shown = rest if len(rest) < room else rest[: max(room - 2, 0)]
            more = Text(f"and {len(rest) - len(shown)} more; see --run NAME or --once", "dim")
            briefs = [_brief(each, console) for each in shown]
            return [*parts, Text(), *briefs, *[more] * (len(shown) < len(rest))]
        parts, room = [*parts, *block], room - _lines(console, block)
    return parts


def _brief(run: Seen, console: Console) -> Text:
    kinds = ", ".join(dict.fromkeys(finding["kind"] for finding in run["findings"]))
    return one_line(
        (shortened(printable(run["run"]), max(console.width - 44, 8)), "bold"),
        (f"  {run['state']}", STATE_STYLES[run["state"]]),
        f"  MFU {percent(run['mfu_ratio'], 1)}",
        (kinds and f"  {kinds.replace('_', ' ')}", "yellow"),
    )


def _lines(console: Console, parts: Sequence[RenderableType]) -> int:
    return len(console.render_lines(Group(*parts), pad=False))


def _hanging(mark: str, style: str, text: str, console: Console) -> Iterator[Text]:
    for line in Text(printable(text)).wrap(console, max(console.width - 2, 2), overflow="fold"):
        line.rstrip()
        yield one_line((mark, f"bold {style}"), " ", line)
        mark = " "


def _is_missing(problem: str) -> bool:
    """A refused token or a TLS error shows that a server is there."""
    return not (needs_token(problem) or tls_fix(problem))


def _problem_line(url: str, problem: str) -> str:
    if tls_fix(problem):
        return why_not_reached(url, problem)
    return f"{url} {'refuses' if needs_token(problem) else 'does not answer'}: {problem}"


def _header(seen: Seen, console: Console, *, is_live: bool) -> Iterator[RenderableType]:
    daemons = seen["daemons"]
    down = [daemon for daemon in daemons if daemon["problem"]]
    where = f"{len(daemons) - len(down)} of {len(daemons)} daemons answer"
    yield one_line(
        ("perfd top", "bold"),
        f"  {where if len(daemons) > 1 else daemons[0]['url']}",
        ("  simulated" * seen["simulated"], "magenta"),
        ("  q quits" * is_live, "dim"),
    )
    shown = down[:_MOST_PROBLEMS] if is_live else down
    for daemon in shown:
        yield from _hanging("x", "red", _problem_line(daemon["url"], daemon["problem"]), console)
    if len(down) > len(shown):
        yield Text(f"  and {len(down) - len(shown)} more", "red")
    if len(down) == len(daemons) and all(_is_missing(each["problem"]) for each in down):
        yield Text(f"\n{_NO_DAEMON}")
    blind: dict[str, list[str]] = {}
    for daemon in daemons:
        if daemon["nvml_problem"]:
            blind.setdefault(daemon["nvml_problem"], []).append(daemon["url"])
    for problem, urls in list(blind.items())[: 2 if is_live else None]:
        others = f" and {len(urls) - 1} more" * (len(urls) > 1)
        source = f" from {urls[0]}{others}" * (len(daemons) > 1)
        yield from _hanging("?", "blue", f"No GPU readings{source}: {problem}", console)


def _run(run: Seen, seen: Seen, console: Console, most: int | None) -> Iterator[RenderableType]:
    facts = [f"step {run['step']:,}"] if run["step"] is not None else []
    facts.append(f"{run['world_devices']:,} x {printable(run['device'])}")
    name = Text(shortened(printable(run["run"]), max(console.width - 24, 8)), "bold")
    yield Text()
    yield one_line(
        name, "  ", (run["state"], STATE_STYLES[run["state"]]), (f"  {', '.join(facts)}", "dim")
    )

    # A run that has ended has no live rates, and keeps those of all its time.
    rates, overall = (run, "") if run["local_devices"] else (run["overall"], " overall")
    mfu = one_line(f"MFU{overall} ", (percent(rates["mfu_ratio"], 1), "bold"))
    rest = one_line("  ", (or_dash(figure, rates["tokens_per_second"]), "bold"), " tokens/s")
    if run["update_mfu_ratio"] is not None:
        mfu.append(f" ({percent(run['update_mfu_ratio'], 1)} in updates)")
    if run["eta_seconds"] is not None:
        rest.append(f"  ETA {duration(run['eta_seconds'])}")
    if run["goodput_ratio"] is not None:
        rest.append(f"  goodput {percent(run['goodput_ratio'])}")
    room = min(console.width - len(mfu) - len(rest) - 1, _SPARK_POINTS)
    sparks = _sparkline(seen["history"][run["run"]], seen["time"], room, console)
    yield Text.assemble(mfu, (sparks and f" {sparks}", "steel_blue"), rest)
    if run["peak_share_ratio"]:
        yield from _split(run["peak_share_ratio"], console)
    if run["unused_ratio"]:
        yield _largest("Unused:", run["unused_ratio"], console)
    if run["phase_ratio"]:
        yield _largest("Step:", run["phase_ratio"], console)

    messages = [finding["message"] for finding in run["findings"]]
    for message in messages[:most]:
        yield from _hanging("!", "yellow", message, console)
    if most and len(messages) > most:
        yield Text(f"  and {len(messages) - most} more; see --once", "dim")
    yield from _evidence(run, messages, console, most)
    if (why := rates["absent"].get("mfu_ratio")) and why not in messages:
        yield from _hanging("?", "blue", f"No MFU: {why}", console)
    if run["local_devices"] and not run["compared_ranks"]:
        why = run["absent"].get("compared_ranks")
        if why and why not in messages and why != rates["absent"].get("mfu_ratio"):
            yield from _hanging("?", "blue", why, console)
    if 0 < run["coverage_ratio"] < 1:
        scaled = (
            f"These figures are scaled from {run['local_devices']:,} of the run's "
            f"{run['world_devices']:,} devices."
        )
        yield from _hanging("?", "blue", scaled, console)


def _evidence(run: Seen, told: list[str], console: Console, most: int | None) -> Iterator[Text]:
    """Show the stall and the groups of ranks. `told` are the findings' messages."""
    stall, evidence = run["stall"], run["evidence"]
    if stall:
        rest = (stall["message"].removesuffix(message) for message in told)
        yield from _hanging("!", "yellow", min([stall["message"], *rest], key=len), console)
        told = [*told, stall["message"]]
    if why := run["absent"].get("evidence"):
        yield from _hanging("?", "blue", why, console)
    if not evidence:
        return
    if not any(each in evidence["message"] or evidence["message"] in each for each in told):
        yield from _hanging("!", "yellow", headline(evidence), console)
    if evidence["earlier"] and run["local_devices"]:
        return
    for group in groups_of(evidence)[: most or _MOST_FINDINGS]:
        title, *frames = group_lines(group, is_brief=True)
        yield one_line((">", "bold yellow"), " ", printable(title))
        for frame in frames if most in (None, _MOST_FINDINGS) else ():
            yield one_line((f"  {shortened(printable(frame), max(console.width - 2, 8))}", "dim"))


def _largest(title: str, shares: dict[str, float], console: Console) -> Text:
    """Return one line with as many of the largest shares as fit."""
    line = one_line((title, "dim"))
    for name, share in sorted(shares.items(), key=lambda each: -each[1]):
        entry = Text(f"  {shortened(printable(name), 24)} {share:.1%}")
        if share < 0.0005 or line.cell_len + entry.cell_len > console.width:
            break
        line.append(entry)
    return line


def _sparkline(points: list[Seen], now: float, room: int, console: Console) -> str:
    """From 0 to the highest. A time without an MFU is a gap."""
    sparks = _ASCII_SPARKS if console.options.ascii_only else _SPARKS
    by_step = {point["time"] // STEP_SECONDS: point["mfu_ratio"] for point in points}
    latest = int(now // STEP_SECONDS)
    values = [by_step.get(step) for step in range(latest + 1 - room, latest + 1)]
    top = max(filter(None, values), default=1)
    heights = (" " if value is None else sparks[round(value / top * 6)] for value in values)
    return "".join(heights).strip()


def _split(shares: dict[str, float], console: Console) -> Iterator[Text]:
    has_colours = console.color_system and not console.no_color and not console.options.ascii_only
    bar, legend, so_far = Text(no_wrap=True), [Text.assemble(("Since warm-up:", "dim"))], 0.0
    for use, share in shares.items():
        colour, character = _USES[use]
        so_far += share
        cells = round(so_far * console.width) - len(bar)
        bar.append(("▆" if has_colours else character) * cells, colour)
        if share >= 0.0005:
            entry = Text.assemble(
                ("■" if has_colours else character, colour), f" {use} {share:.1%}"
            )
            if legend[-1] and len(legend[-1]) + 2 + len(entry) > console.width:
                legend.append(Text())
            legend[-1].append("  " * bool(legend[-1])).append(entry)
    yield bar
    yield from legend
