"""Write the Grafana dashboards, the Prometheus rules and an Alertmanager configuration."""

import argparse
import re
from pathlib import Path

from perfd.cli._messages import CommandError, say

GRAFANA_URL = "http://localhost:3000"  # in the links of the bundled rules

_PACKAGE = Path(__file__).parents[1]
# A wheel has grafana/ inside the package. A checkout has it beside the package.
_BUNDLE = (_PACKAGE if (_PACKAGE / "grafana").is_dir() else _PACKAGE.parent) / "grafana"
_PLAIN, _WITH_RULES = "dashboards", "dashboards-with-rules"

_EPILOG = """\
what to do with the files:
  dashboards/*.json          Import them in Grafana.
  provisioning/dashboards/   Or copy this to Grafana's provisioning folder. It
                             loads them from /etc/perfd/dashboards. Change its
                             `path` if they are elsewhere.
  provisioning/datasources/  Optional, for the same folder. Set
                             PERFD_PROMETHEUS_URL in Grafana's environment.
  rules/perfd.yaml           Add it to Prometheus's rule_files.
  alertmanager/perfd.yaml    Follow its comments.

Prometheus may scrape the daemons under any job name. A node is a value of the
label `instance`.

With --use-rules, keep the rules' interval of 30 s. The totals of a time range
lag by about a minute.

Without --use-rules:
  - Fleet's problems, and Run's earlier problems, are only those that single
    daemons found. A slow pipeline stage shows only if one daemon has all
    stages.
  - Pauses and stalls are estimates if the run changed its nodes in the range.
  - On VictoriaMetrics, a run's name of over 32 characters may make a query too
    long. Raise -search.maxQueryLen.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "folder",
        metavar="DIR",
        help="the folder in which to write alertmanager/, dashboards/, provisioning/ and rules/",
    )
    add(
        "--use-rules",
        action="store_true",
        help="write dashboards that use the recording rules. They are faster, but Prometheus must "
        "load rules/ (default: dashboards that need no rules)",
    )
    add(
        "--grafana-url",
        metavar="URL",
        default=GRAFANA_URL,
        help="the URL at which people open Grafana. The links in alerts use it (default: "
        "%(default)s)",
    )
    add(
        "--force",
        action="store_true",
        help="overwrite existing files that have other content (default: write nothing if there is "
        "such a file)",
    )


def _bundle(*, use_rules: bool, grafana_url: str) -> dict[Path, bytes]:
    """Return the files to write, by their paths inside the folder."""
    files = {}
    for source in sorted(path for path in _BUNDLE.rglob("*") if path.suffix in (".json", ".yaml")):
        kind, *rest = source.relative_to(_BUNDLE).parts
        if kind != (_PLAIN if use_rules else _WITH_RULES):
            content = source.read_bytes().replace(GRAFANA_URL.encode(), grafana_url.encode())
            files[Path(_PLAIN if kind == _WITH_RULES else kind, *rest)] = content
    return files


def main(arguments: argparse.Namespace) -> int:
    if not arguments.folder:
        raise CommandError("DIR is empty: give a folder, or . for the current one")
    url = arguments.grafana_url.strip().rstrip("/")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url, re.ASCII):
        raise CommandError("--grafana-url must look like https://HOST or https://HOST/grafana")
    folder = Path(arguments.folder)
    bundle = _bundle(use_rules=arguments.use_rules, grafana_url=url)
    if not bundle:
        raise CommandError(
            "this copy of perfd has no dashboards: install perfd again from a complete checkout, "
            "which has the grafana/ folder",
            exit_code=1,
        )
    files = {folder / path: content for path, content in bundle.items()}
    try:
        differing = [path for path in files if path.exists() and path.read_bytes() != files[path]]
        if differing and not arguments.force:
            raise CommandError(
                "nothing was written, because these files already exist with other content: "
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
    say(
        f"{folder} holds dashboards/ and provisioning/ for Grafana, rules/ for Prometheus, and "
        "alertmanager/ for Alertmanager"
    )
    if arguments.use_rules:
        say("these dashboards stay empty until Prometheus has loaded rules/perfd.yaml")
    return 0
