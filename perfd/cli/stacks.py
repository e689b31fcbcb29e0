"""Show the current Python stacks of a run's ranks, and the evidence of a hang or a crash."""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from perfd.cli._arguments import within
from perfd.cli._daemons import Daemons
from perfd.cli._evidence import Json, group_lines, groups_of, headline
from perfd.cli._messages import print_lines, say
from perfd.cli._words import clock
from perfd.client._transport import Connection, tls_fix, why_not_reached
from perfd.protocol import RUNS_PATH, STACKS_PATH

JSON_VERSION = 1
_POLL_SECONDS = 0.25
_FROM_RUN = ("run", "state", "step", "stall", "stacks", "evidence")
_NO_ROUTE = "the daemon is too old for `perfd stacks`, or the URL is not a daemon's root"
_EPILOG = """\
The run goes on. An answer takes up to one PERFD_INTERVAL. If the daemon has a
token, set PERFD_TOKEN to it.

Ranks with equal stacks form a group. The innermost frame is last. Stacks leave
out perfd's own frames, and those that torch adds to each call of a module.
A stack of more than 64 frames loses its middle.

--json prints `version` (1), `problems` by URL, `runs` and `expired_evidence`.
Each run has `run`, `state`, `step`, `stall`, `stacks` and `evidence`, as the
daemon's /openapi.json describes them.

The exit code is 1 if a daemon cannot be asked, or if there is nothing to show.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "urls",
        nargs="*",
        metavar="URL",
        help="the daemons to ask, such as node1 or http://node1:9473 (default: PERFD_URL, or "
        "http://127.0.0.1:9473)",
    )
    add("--run", metavar="NAME", help="ask only the run with this name (default: all runs)")
    add("--json", action="store_true", help="print JSON instead of text")
    add(
        "--timeout",
        type=within(0, 3600, float),
        default=10.0,
        metavar="SECONDS",
        help="wait at most this many seconds for the ranks to answer (default: 10)",
    )


def main(arguments: argparse.Namespace) -> int:
    daemons = Daemons(arguments.urls, arguments.run)
    query = (
        "" if arguments.run is None else "?" + urlencode({"run": arguments.run}, errors="replace")
    )
    asked = daemons.ask_each(lambda connection: connection.request(STACKS_PATH + query, {}))
    problems = {url: _why(answer) for url, answer in asked.items() if isinstance(answer, str)}

    def is_awaited(connection: Connection) -> bool:
        answer = asked[connection.url]
        if isinstance(answer, str) or not answer.get("runs"):
            return False
        runs = connection.request(f"{RUNS_PATH}?ranks=false&ended_within=0")["runs"]
        return any(r["run"] in answer["runs"] and _is_incomplete(r) for r in runs)

    deadline = time.monotonic() + arguments.timeout
    while True in daemons.ask_each(is_awaited).values() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)

    seen = daemons.look()
    problems = {
        each["url"]: each["problem"] for each in seen["daemons"] if each["problem"]
    } | problems
    runs = [{key: run[key] for key in _FROM_RUN} for run in seen["runs"]]
    runs = [run for run in runs if run["stacks"] or run["evidence"]]
    found = {"problems": problems, "runs": runs, "expired_evidence": seen["expired_evidence"]}
    for url, problem in problems.items():
        say(why_not_reached(url, problem) if tls_fix(problem) else f"cannot ask {url}: {problem}")
    if not (runs or seen["expired_evidence"] or len(problems) == len(asked)):
        which = "no run" if arguments.run is None else f"no run named {arguments.run}"
        say(f"{which} has a live rank, or evidence of a hang or a crash")
    print_lines(
        [json.dumps({"version": JSON_VERSION, **found})] if arguments.json else _lines(found)
    )
    return int(bool(problems) or not (runs or seen["expired_evidence"]))


def _why(problem: str) -> str:
    return _NO_ROUTE if problem.startswith("HTTP 404") else problem


def _is_incomplete(run: Json) -> bool:
    return bool(
        (run["stacks"] or {}).get("awaited_ranks") or (run["stall"] or {}).get("collecting")
    )


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for run in found["runs"]:
        step = "" if run["step"] is None else f" at step {run['step']}"
        yield f"{run['run']}: {run['state']}{step}"
        yield from _run_lines(run)
        yield ""
    for evidence in found["expired_evidence"]:
        when = clock(evidence["time"])
        yield f"{evidence['run']}: expired on {evidence['daemon']}. This is from {when}"
        yield headline(evidence)
        yield from _groups(groups_of(evidence), evidence["omitted_ranks"])
        yield ""


def _run_lines(run: Json) -> Iterator[str]:
    """Show live stacks in place of those in the evidence, if any rank has answered."""
    from perfd.accounting._evidence.words import rank_ranges

    stall, stacks, evidence = run["stall"], run["stacks"], run["evidence"]
    if stall:
        yield stall["message"]
    if evidence and not (stall and evidence["message"] in stall["message"]):
        yield headline(evidence)
    if stacks and stacks["groups"]:
        failures = evidence["failures"] if evidence and not evidence["earlier"] else []
        yield from _groups([*failures, *stacks["groups"]], stacks["omitted_ranks"])
    elif evidence:
        yield from _groups(groups_of(evidence), evidence["omitted_ranks"])
    reasons = {
        "awaited_ranks": "Such a process is stopped, holds Python's GIL, cannot reach its daemon, "
        "or has a PERFD_INTERVAL above --timeout.",
        "unable_ranks": "Such a process has PERFD_EVIDENCE=0 or an older client, or is simulated.",
    }
    for key, reason in reasons.items():
        if stacks and (ranks := stacks[key]):
            yield ""
            yield f"No stack from rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks)}. {reason}"


def _groups(groups: list[Json], omitted_ranks: int) -> Iterator[str]:
    for group in groups:
        yield ""
        yield from group_lines(group)
    if omitted_ranks:
        yield ""
        yield f"{omitted_ranks:,} more ranks have other stacks."
