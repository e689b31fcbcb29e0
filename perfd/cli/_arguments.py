"""Types for argparse that say what they want."""

import argparse
import contextlib
from collections.abc import Callable

from perfd.cli._messages import CommandError
from perfd.client._options import resolve
from perfd.protocol import Precision, parse_precision

GATE_FAILED = 3  # an exit code


def within(low: float, high: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (number := kind(text)) <= high:
                return number
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(
            f"must be a {whole}number from {low:g} to {high:g}, not {text!r}"
        )

    return parse


def parse_share(text: str | None, flag: str) -> float | None:
    """Read 0.05 or 5%. A bare 5 is refused, because a bare 0.5 would then have two meanings."""
    if text is None:
        return None
    number = text.strip().removesuffix("%")
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(number) / (1 if number == text.strip() else 100)) <= 1:
            return share
    raise CommandError(
        f"{flag} must be a share such as 0.3, or a percentage such as 30%, not {text!r}"
    )


def precision(text: str) -> Precision:
    try:
        return parse_precision(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None


def daemon_url(text: str, source: str | None = None) -> str:
    try:
        return resolve({"url": text}, {}).url
    except ValueError:
        shown = source or ("a URL" if "@" in text else repr(text))  # it may hold a password
        raise CommandError(f"{shown} must look like HOST or http://HOST:9473") from None
