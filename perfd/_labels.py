"""Defines the labels that say who owns a run, for both the client and the daemon."""

import numbers
import re
from collections.abc import Mapping

from perfd._fields import MAX_TEXT

MAX_LABELS = 16  # that the user gives
MAX_KEY = 64
# The client finds these by itself, beside the user's.
FOUND_KEYS = ("user", "slurm_job", "slurm_account", "slurm_partition", "k8s_namespace")

_EXAMPLE = "team=vision,project=x"


def prometheus_name(key: str) -> str:
    """Return the label on `perfd_run_labels` for a key: "cost-center" is "label_cost_center"."""
    return "label_" + re.sub(r"[^A-Za-z0-9_]", "_", key)


def parse_labels(given: object) -> dict[str, str]:
    """Read a mapping, or text such as "team=vision,project=x". An empty value means no label."""
    if isinstance(given, str):
        pairs = [_pair(part) for part in re.split(r"[,\n]", given) if part.strip()]
    elif isinstance(given, Mapping):
        pairs = [(key, "" if value is None else value) for key, value in given.items()]
    else:
        raise TypeError('must be a dict, such as {"team": "vision"}')
    if len(pairs) > MAX_LABELS:
        raise ValueError(f"must have at most {MAX_LABELS} labels")
    labels: dict[str, str] = {}
    for key, value in pairs:
        if not isinstance(key, str) or not isinstance(value, str | numbers.Real):
            raise TypeError("must have strings as keys, and strings or numbers as values")
        key, text = key.strip(), str(value).strip()
        if not (0 < len(key) <= MAX_KEY and key.isprintable()):
            raise ValueError(f"must have keys of 1 to {MAX_KEY} printable characters")
        if len(text) > MAX_TEXT or not text.isprintable():
            raise ValueError(f"must have values of at most {MAX_TEXT} printable characters")
        if prometheus_name(key) in map(prometheus_name, labels):
            raise ValueError(
                "must not have two keys that both become the Prometheus label "
                f"{prometheus_name(key)}"
            )
        labels[key] = text
    return labels


def _pair(part: str) -> tuple[str, object]:
    key, equals, value = (each.strip() for each in part.partition("="))
    if len(value) > 1 and value[0] in "'\"" and value.find(value[0], 1) == len(value) - 1:
        value = value[1:-1]
    elif re.search(r"\s#", value):  # Docker and systemd keep a comment at the end of a line
        raise ValueError(
            "must not have a comment after a value. If a value contains #, put it in quotes"
        )
    elif "=" in value:  # most likely, a space or a semicolon is in place of the comma
        equals = ""
    if not equals:
        raise ValueError(f"must be KEY=VALUE pairs with commas between them, as in {_EXAMPLE}")
    return key, value


def merged(first: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
    """Return `first`, and those of `others` whose name in Prometheus is still free."""
    taken = set(map(prometheus_name, first))
    return {**first, **{k: v for k, v in others.items() if prometheus_name(k) not in taken}}
