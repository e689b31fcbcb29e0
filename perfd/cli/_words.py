"""Numbers as people read them."""

import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds)} s"


def short(count: float) -> str:
    for word, size in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= size:
            return f"{figure(count / size)} {word}"
    return figure(count)


def or_dash(show: Callable[[Any], str], value: Any) -> str:
    return "-" if value is None else show(value)


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 or not amount else figure(amount)


def clock(unix_time: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return time.strftime(form, time.localtime(unix_time))


def figure(value: float) -> str:
    """Round to three digits, or to a whole number. Never use an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{Decimal(f'{value:.3g}'):f}"
