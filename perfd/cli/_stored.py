"""Finds the stored runs that a command line names."""

import argparse
import os
from pathlib import Path

from perfd._records import Json
from perfd._records.folder import default_folder, files_in
from perfd._records.launches import launches_of, name_of
from perfd.cli._messages import CommandError, say
from perfd.protocol import read_variable

_SHORTEST_ID = 4
_MOST_WARNINGS = 5
_NO_DETAIL = {"events": [], "ranks": [], "history": {"interval_seconds": 1, "points": []}}


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--records",
        metavar="DIR",
        help="read the records from this folder (default: PERFD_RECORDS, or "
        "$XDG_STATE_HOME/perfd/runs, or ~/.local/state/perfd/runs)",
    )


class Store:
    """A folder of records. It is read only when a name must be looked up in it.

    A look-up or a list reads every file. With 10,000 records of 18 kB, that takes 10 s on one vCPU.
    """

    def __init__(self, given: str | None) -> None:
        given = given or read_variable(os.environ, "PERFD_RECORDS")
        self.folder = Path(os.path.expanduser(given) if given else default_folder(os.environ))
        self._is_default = not given
        self._launches: list[list[Json]] | None = None

    def launches(self) -> list[list[Json]]:
        """Return the records by launch, the latest first. They lack history, events and ranks."""
        if self._launches is None:
            records = sorted(self._read_all(), key=lambda record: -record["start_time"])
            self._launches = launches_of(records)
        return self._launches

    def _read_all(self) -> list[Json]:
        try:
            paths = [path for path, _ in files_in(self.folder)]
        except OSError as error:
            if self._is_default and isinstance(error, FileNotFoundError):
                return []
            raise CommandError(f"cannot read {self.folder}: {error.strerror}") from None
        records, problems = [], []
        for path in (path for path in paths if path.suffix == ".json"):
            try:
                records += [each | _NO_DETAIL for each in _read(path) if each["id"]]
            except CommandError as error:
                problems.append(str(error))
        for problem in problems[:_MOST_WARNINGS]:
            say(problem)
        if len(problems) > _MOST_WARNINGS:
            say(f"{len(problems) - _MOST_WARNINGS:,} more files cannot be read")
        return records

    def find(self, names: list[str]) -> list[list[Json]]:
        """Return the launches of these files, runs and ids. Without any, return the latest."""
        asked: list[str | None] = [*names] or [None]
        records = [record for name in asked for record in self._records_of(name)]
        once = {(record["id"] or record["file"], name_of(record)): record for record in records}
        return launches_of(once.values())

    def latest_two(self, name: str) -> list[list[Json]]:
        """Return a run's two latest launches, the earlier first. A file or an id has none."""
        named = [] if _is_a_file(name) else self._launches_of_run(name)
        if len(named) == 1:
            raise CommandError(
                f"{name} has only one launch, so there is nothing to compare it with"
            )
        return [_in_full(launch) for launch in reversed(named[:2])]

    def _launches_of_run(self, name: str) -> list[list[Json]]:
        return [launch for launch in self.launches() if name_of(launch[0]) == name]

    def _records_of(self, name: str | None) -> list[Json]:
        if name is not None and _is_a_file(name):
            return _read(Path(name))
        return _in_full(self._launch_named(name))

    def _launch_named(self, name: str | None) -> list[Json]:
        launches = self.launches()
        if name is None:
            if not launches:
                raise CommandError(
                    f"there is no record in {self.folder}. `perfd run` saves one for each run"
                )
            return launches[0]
        named = self._launches_of_run(name)
        if len(named) > 1:
            say(
                f"{name} has {len(named):,} launches, and perfd uses the latest. `perfd runs` "
                "lists them all"
            )
        if named:
            return named[0]
        by_id = [
            launch
            for launch in launches
            if len(name) >= _SHORTEST_ID and any(each["id"].startswith(name) for each in launch)
        ]
        if len(by_id) > 1:
            raise CommandError(
                f"{len(by_id)} ids begin with {name}: give more characters of the id"
            )
        if by_id:
            return by_id[0]
        if os.path.isdir(name):
            raise CommandError(f"{name} is a folder: use --records {name}, or name its files")
        raise CommandError(
            f"{name} is not a file, and no run in {self.folder} has that name or id. `perfd runs` "
            "lists the runs"
        )


def _is_a_file(name: str) -> bool:
    return os.path.exists(name) and not os.path.isdir(name)  # it may be a pipe


def _in_full(launch: list[Json]) -> list[Json]:
    return [record for each in launch for record in _read(Path(each["file"]))]


def _read(path: Path) -> list[Json]:
    from perfd._records.reading import UnreadableError, read  # here, because it needs pydantic

    try:
        return read(path)
    except UnreadableError as error:
        raise CommandError(str(error)) from None
