"""Reads the client's options: first `init`'s arguments, then PERFD_* variables, then defaults."""

import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from perfd import protocol
from perfd._interrupts import reraise_interrupt, suppress
from perfd._labels import MAX_LABELS, merged, parse_labels
from perfd.client._log import WarnOnce


@dataclass(frozen=True, kw_only=True)
class Options:
    run: str | None = None
    url: str = f"http://127.0.0.1:{protocol.DEFAULT_PORT}"
    shared_by: int = 1
    scope: protocol.Scope | None = None
    reporting_rank: int = 0
    cumulative: bool = False
    devices: int = 1
    device_name: str | None = None
    precision: protocol.Precision | None = None
    peak_tflops: float | Literal["measure"] | None = None
    total_steps: int | None = None
    warmup_steps: int = 1
    attention: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    # These have a variable and no argument.
    token: str | None = field(default=None, repr=False)
    tag: str = ""
    interval: float = 2.0
    disabled: bool = False
    strict: bool = False
    phases: bool = True
    evidence: bool = True
    # These have neither.
    simulated: bool = False  # only `perfd simulate` sets it
    unreadable: tuple[str, ...] = ()  # variables with a wrong value, on which a figure depends

    def with_warmup(self) -> "Options":
        """Return these options with at least one step of warm-up."""
        return replace(self, warmup_steps=max(self.warmup_steps, 1))

    def reporting_rank_for(self, rank: int, world_size: int) -> int:
        """Return the rank that reports this rank's work: itself, unless the scope is "job"."""
        if self.scope != "job":
            return rank
        return world_size - 1 if self.reporting_rank == -1 else self.reporting_rank


def clean_text(text: str) -> str:
    """Make text from the system fit a snapshot: file and host names can hold any bytes."""
    return text.encode(errors="backslashreplace").decode()[: protocol.MAX_TEXT]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("must be a string")
    if not 0 < len(value.strip()) <= protocol.MAX_TEXT:
        raise ValueError(f"must be 1 to {protocol.MAX_TEXT} characters")
    return clean_text(value.strip())


def _number(
    low: float, high: float, *, whole: bool = False, unit: str = "", other: str = ""
) -> Callable[..., Any]:
    wanted = f"must be a {'whole ' * whole}number{unit} from {low:g} to {high:g}{other}"

    def parse(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise TypeError(wanted)
        if whole and isinstance(value, str) and re.fullmatch(r"[0-9]{1,3}\.000", value.strip()):
            raise ValueError(f"{wanted}, without a thousands separator")
        with suppress(ValueError, OverflowError):
            number = float(value)
            if low <= number <= high and (number.is_integer() or not whole):
                return int(number) if whole else number
        raise ValueError(wanted)

    return parse


_tflops = _number(
    protocol.MIN_PEAK_TFLOPS, protocol.MAX_PEAK_TFLOPS, unit=" of TFLOP/s", other=', or "measure"'
)


def _peak(value: object) -> Any:
    return "measure" if str(value).strip().lower() == "measure" else _tflops(value)


def _scope(value: object) -> str:
    word = str(value).strip().lower()
    if word not in ("rank", "job"):
        raise ValueError('must be "rank" or "job"')
    return word


def _url(value: object) -> str:
    text = _text(value).rstrip("/")
    with suppress(ValueError):  # urlsplit and .port raise it
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.port is None and "://" not in text:
            parts = parts._replace(netloc=f"{parts.netloc}:{protocol.DEFAULT_PORT}")
        plain = all("!" <= c <= "~" for c in text) and not any(c in text for c in "@?#")
        host = parts.hostname or ""
        is_host = re.fullmatch(r"[\w.:%-]+", host) and not host.isdigit()
        plain = plain and ("://" in text or "//" not in text)
        if plain and parts.scheme in ("http", "https") and is_host and parts.port != 0:
            return parts.geturl()
    raise ValueError(f"must look like http://HOST:{protocol.DEFAULT_PORT}")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "strict": protocol.parse_switch,  # first: it decides what a wrong value among the others does
    "run": _text,
    "url": _url,
    "shared_by": _number(1, protocol.MAX_RANKS, whole=True),
    "scope": _scope,
    "reporting_rank": _number(-1, protocol.MAX_RANKS, whole=True),
    "cumulative": protocol.parse_switch,
    "devices": _number(1, protocol.MAX_RANKS, whole=True),
    "device_name": _text,
    "precision": protocol.parse_precision,
    "peak_tflops": _peak,
    "total_steps": _number(1, protocol.MAX_INTEGER, whole=True),
    "warmup_steps": _number(0, protocol.MAX_INTEGER, whole=True),
    "attention": _text,
    "labels": parse_labels,
    "token": protocol.parse_token,
    "tag": _text,
    "interval": _number(0.01, 3600, unit=" of seconds"),
    "disabled": protocol.parse_switch,
    "phases": protocol.parse_switch,
    "evidence": protocol.parse_switch,
}
_OTHER_VARIABLES = {"peak_tflops": ["DEVICE_TFLOPS"]}
VARIABLES = tuple(f"PERFD_{name.upper()}" for name in _PARSERS)
_SECRET = ("token", "url")  # a refused URL may hold a password


def _shown(name: str, value: object) -> str:
    return "" if name in _SECRET else f", not {value!r}"


def _with_more_labels(given: Mapping[str, str], more: Mapping[str, str]) -> dict[str, str]:
    """The script may name its project, and the cluster its team."""
    labels = merged(given, more)
    if len(labels) > MAX_LABELS:
        raise ValueError(f"must have at most {MAX_LABELS} labels together with the script's")
    return labels


def wrong_variables(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each variable that `resolve` would ignore, with the reason."""
    found: list[tuple[str, str]] = []
    resolve({}, environ, lambda variable, problem: found.append((variable, problem)))
    return found


def resolve(
    arguments: Mapping[str, object],
    environ: Mapping[str, str],
    complain: Callable[[str, str], None] | None = None,
) -> Options:
    """Read the options.

    A wrong argument raises. A wrong variable is logged and ignored, and the daemon leaves out the
    figures that depend on it. An argument of None counts as not given.
    """
    values: dict[str, Any] = {}
    for name, value in arguments.items():
        if value is not None:
            try:
                values[name] = _PARSERS[name](value)
            except (TypeError, ValueError) as error:
                reraise_interrupt(error)
                raise type(error)(f"perfd: {name} {error}{_shown(name, value)}") from None
    given = set(values)

    log, unreadable = WarnOnce(strict=False), []
    complain = complain or log.bad_input
    for name, parse in _PARSERS.items():
        for variable in (f"PERFD_{name.upper()}", *_OTHER_VARIABLES.get(name, ())):
            text = protocol.read_variable(environ, variable)
            if (name in values and name != "labels") or not text:
                continue
            try:
                value = parse(text)
                values[name] = _with_more_labels(values[name], value) if name in values else value
            except ValueError as error:
                reraise_interrupt(error)
                problem = f"{variable} is ignored: it {error}{_shown(name, text)}"
                if variable in (*protocol.COUNT_VARIABLES, *protocol.PEAK_VARIABLES):
                    unreadable.append(variable)
                    problem += ". The figures that depend on it are left out"
                elif name == "evidence":  # whoever sets it most likely wants no evidence
                    values[name] = False
                    problem += ". No evidence is sent"
                complain(variable, problem)
        log.strict = values.get("strict", False)

    if values.get("scope") == "job":
        name, harmless, problem = "shared_by", 1, 'cannot be used with scope="job"'
    else:
        name, harmless, problem = "reporting_rank", 0, 'needs scope="job"'
    if values.get(name, harmless) != harmless:
        if name in given:
            raise ValueError(f"perfd: {name} {problem}")
        variable = f"PERFD_{name.upper()}"
        complain(variable, f"{variable} is ignored: it {problem}")
        del values[name]
    return Options(**values, unreadable=tuple(unreadable))
