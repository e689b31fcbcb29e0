"""Write the Grafana dashboards, their provisioning files and the Prometheus rules to a folder."""

import argparse
from pathlib import Path

from perfd.cli._messages import CommandError, say

_BUNDLE = Path(__file__).parents[1] / "grafana"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="gets dashboards/, provisioning/ and rules/")
    parser.add_argument("--force", action="store_true", help="replace files that differ")


def main(arguments: argparse.Namespace) -> int:
    if not arguments.folder:
        raise CommandError("DIR is empty: give a folder, or . for the current one")
    folder = Path(arguments.folder)
    sources = sorted(path for path in _BUNDLE.rglob("*") if path.suffix in (".json", ".yaml"))
    if not sources:
        raise CommandError(
            "this perfd was built without its dashboards: install it from a checkout in which "
            "perfd/grafana is a symbolic link",
            exit_code=1,
        )
    files = {folder / source.relative_to(_BUNDLE): source.read_bytes() for source in sources}
    try:
        differing = [path for path in files if path.exists() and path.read_bytes() != files[path]]
        if differing and not arguments.force:
            raise CommandError(
                "nothing was written, because these are there already and differ: "
                f"{', '.join(map(str, differing))}. Add --force to replace them"
            )
        for path, content in files.items():
            if path in differing or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    except OSError as error:
        raise CommandError(
            f"cannot write to {error.filename or folder}: {error.strerror}"
        ) from None
    say(f"{folder} holds dashboards/ and provisioning/ for Grafana, and rules/ for Prometheus")
    return 0
