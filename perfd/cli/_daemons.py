"""Reads the daemons that `perfd top` and `perfd stacks` are given, and merges their answers."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from perfd.cli._arguments import daemon_url
from perfd.cli._messages import CommandError
from perfd.cli._reader import Reader, token_from
from perfd.client._options import Options
from perfd.client._transport import Connection, DaemonError
from perfd.protocol import RUNS_PATH, read_variable

# The daemon's modules are imported where they are used: --help does not need them.
if TYPE_CHECKING:
    from perfd.server.replies import Runs

_TIMEOUT_SECONDS = 3.0
_MOST_THREADS = 64
_Answer = TypeVar("_Answer")


class Daemons:
    """`given` are URLs or hosts from the command line. With `run`, only that run is shown."""

    def __init__(self, given: list[str], run: str | None) -> None:
        tokens = _token("PERFD_TOKEN"), _token("PERFD_READ_TOKEN")
        self._connections = [Reader(url, *tokens, _TIMEOUT_SECONDS) for url in _urls(given)]
        self._run = run
        self._pool = ThreadPoolExecutor(_MOST_THREADS)

    def ask_each(self, ask: Callable[[Connection], _Answer]) -> dict[str, _Answer | str]:
        """Return each daemon's answer by its URL, or the reason why there is none."""

        def answer(connection: Connection) -> _Answer | str:
            try:
                return ask(connection)
            except (DaemonError, ValueError) as error:
                return str(error)

        urls = [connection.url for connection in self._connections]
        return dict(zip(urls, self._pool.map(answer, self._connections), strict=True))

    def look(self) -> dict[str, Any]:
        from perfd.server.overview import overview

        results = self.ask_each(self._runs)
        answers = {url: each for url, each in results.items() if not isinstance(each, str)}
        seen = overview(answers)
        if self._run is not None:
            for key in ("runs", "expired_evidence"):
                seen[key] = [each for each in seen[key] if each["run"] == self._run]
            seen["history"] = {run["run"]: seen["history"][run["run"]] for run in seen["runs"]}
            seen["gpus"] = [gpu for gpu in seen["gpus"] if self._run in gpu["runs"]]
        daemons = [
            {
                "url": url,
                "problem": result if isinstance(result, str) else None,
                "nvml_problem": None if isinstance(result, str) else result.nvml_problem,
            }
            for url, result in results.items()
        ]
        is_simulated = any(answer.simulated for answer in answers.values())
        return {"daemons": daemons, "simulated": is_simulated, "only": self._run, **seen}

    def _runs(self, connection: Connection) -> "Runs":
        from perfd.server.overview import parse

        sources = str(len(self._connections) > 1).lower()
        return parse(connection.request(f"{RUNS_PATH}?history=true&sources={sources}"))


def _urls(given: list[str]) -> list[str]:
    urls = [daemon_url(text) for each in given for text in each.split(",")]
    if not urls and (text := read_variable(os.environ, "PERFD_URL")):
        return [daemon_url(text, "PERFD_URL")]
    return list(dict.fromkeys(urls)) or [Options.url]


def _token(name: str) -> str | None:
    try:
        return token_from(os.environ, name)
    except ValueError as error:
        raise CommandError(f"{name} {error}") from None
