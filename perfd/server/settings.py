"""The daemon's settings. Each is a flag, and a PERFD_* variable of the same name."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from perfd.accounting import Limits
from perfd.accounting.ledger import MAX_PROCESSES, MAX_RUNS
from perfd.protocol import DEFAULT_PORT, parse_switch, parse_token, read_variable

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# The daemon itself, its expired processes, and the buffers of its connections.
_RESERVED_BYTES = 128 * 2**20
# A rank is estimated at 56 KiB. TLS adds 22 KiB to its connection, as measured with 1,800
# connections and OpenSSL 3.0.
_SHARE_WITH_TLS = 0.7


class SettingsError(ValueError):
    pass


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def local_url(self) -> str:
        """The URL of a daemon without TLS that listens here, for a process on its machine."""
        return f"http://{self.local}"

    @property
    def local(self) -> "Address":
        """Where a process on the same machine finds a daemon that listens here."""
        return Address("127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host, self.port)


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:/\s]*)):)?([0-9]{1,5})", text.strip())
    if match is None or int(match[3]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:9473, 0.0.0.0:9473 or [::]:9473")
    bracketed, plain, port = match.groups()
    return Address(bracketed or plain or ("127.0.0.1" if plain is None else "0.0.0.0"), int(port))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.01 <= float(text) <= 1e9:
            return float(text)
    raise ValueError("must be a number of seconds, 0.01 or more")


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not int(text):
        raise ValueError("must be a whole number, 1 or more")
    return int(text)


def _size(text: str) -> int:
    """Read bytes as Kubernetes writes them: M is 1000 x 1000, and Mi is 1024 x 1024."""
    if match := re.fullmatch(r"([0-9.e+]+) ?(?:([KMGT])(i?))?B?", text.strip(), re.IGNORECASE):
        unit: int = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
        with contextlib.suppress(ValueError, OverflowError):
            if (size := round(float(match[1]) * unit)) >= 64e6:
                return size
    raise ValueError("must be a size of 64M or more, such as 256Mi or 2Gi")


def _folder(text: str) -> str:
    if not text.strip():
        raise ValueError("must be the path of a folder")
    return os.path.expanduser(text)


def _file(text: str) -> str:
    if not text.strip():
        raise ValueError("must be the path of a file")
    return os.path.expanduser(text)


def _networks(text: str) -> tuple[Network, ...]:
    try:
        parts = text.replace(",", " ").split()
        return tuple(ipaddress.ip_network(part, strict=False) for part in parts)
    except ValueError:
        raise ValueError("must be addresses or networks, such as 10.0.0.0/8,fd00::/8") from None


def _setting(default: Any, parse: Callable[[str], Any], metavar: str | None, help: str) -> Any:
    """Without a `metavar`, its flag takes no value."""
    metadata = {"parse": parse, "metavar": metavar, "help": help}
    return field(default=default, metadata=metadata, repr=parse is not parse_token)


def _duration(default: float, help: str) -> Any:
    return _setting(default, _seconds, "SECONDS", help)


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address = _setting(
        Address("127.0.0.1", DEFAULT_PORT),
        _address,
        "HOST:PORT",
        "listen on this address. Use 0.0.0.0:9473 to accept connections from other nodes, or port "
        "0 for any free port",
    )
    window: float = _duration(Limits.window, "compute the live rates over this many seconds")
    stall_after: float = _duration(
        Limits.stall_after,
        "report a rank as stalled if it reports no step for this many seconds, and as silent if it "
        "sends nothing for that long. A rank with slow steps gets three times its usual gap "
        "between reports",
    )
    pause_limit: float = _duration(
        Limits.pause_limit,
        "report a run as stalled if a pause(), a phase() or a compilation lasts longer than this "
        "many seconds",
    )
    start_limit: float = _duration(
        Limits.start_limit,
        "report a run as stalled if its first step has not come after this many seconds",
    )
    expire_after: float = _duration(
        Limits.expire_after,
        "remove a rank that has sent nothing for this many seconds. Keep it above the scrape "
        "interval",
    )
    poll_interval: float = _duration(2.0, "seconds between two readings of the GPUs through NVML")
    nvml_down_limit: float = _duration(
        300.0, "make /livez fail if NVML worked earlier and has now been down for this many seconds"
    )
    no_gpu_metrics: bool = _setting(
        False,
        parse_switch,
        None,
        "leave the GPU metrics out of /metrics, for example if another exporter has them. The "
        "daemon then leaves GPM and Xid events to that exporter. It still detects each GPU's peak",
    )
    no_rank_metrics: bool = _setting(
        False, parse_switch, None, "leave the per-rank metrics out of /metrics"
    )
    evidence: bool = _setting(
        True,
        parse_switch,
        "0|1",
        "with 1, collect stacks and the text of exceptions when a run hangs or crashes. With 0, "
        "collect neither. Stalls are still logged, and a failed rank is still named",
    )
    max_runs: int = _setting(
        MAX_RUNS, _count, "N", "keep at most this many runs, and refuse further ones"
    )
    max_ranks: int = _setting(
        MAX_PROCESSES,
        _count,
        "N",
        "keep at most this many ranks (processes) over all runs, and refuse further ones",
    )
    max_connections: int = _setting(
        MAX_PROCESSES, _count, "N", "accept at most this many connections that send reports"
    )
    max_memory: int | None = _setting(
        None,
        _size,
        "SIZE",
        "refuse new ranks to keep the daemon's memory under this size, such as 256Mi or 2Gi "
        "(default: no limit)",
    )
    peaks: str | None = _setting(
        None,
        str,
        "FILE",
        "read peaks from this TOML file, to add devices or to correct the built-in table (default: "
        "only the built-in table)",
    )
    records: str | None = _setting(
        None, _folder, "DIR", "save a record of each run in this folder (default: save no records)"
    )
    token: str | None = _setting(
        None,
        parse_token,
        "TOKEN",
        "require this token from every client that writes, such as a trainer (default: no token, "
        "and only this machine and --allow-from may write)",
    )
    allow_from: tuple[Network, ...] = _setting(
        (),
        _networks,
        "CIDR",
        "if there is no token, also accept writes from this address or network, such as "
        "10.0.0.0/8. You can repeat it (default: only loopback)",
    )
    read_token: str | None = _setting(
        None,
        parse_token,
        "TOKEN",
        "require this token, or --token, from every client that reads (default: reading needs no "
        "token)",
    )
    tls_cert: str | None = _setting(
        None,
        _file,
        "FILE",
        "serve HTTPS with the certificate in this PEM file. It needs --tls-key (default: plain "
        "HTTP)",
    )
    tls_key: str | None = _setting(
        None, _file, "FILE", "the PEM file with the private key of --tls-cert"
    )

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def limits(self) -> Limits:
        return Limits(**{limit.name: getattr(self, limit.name) for limit in fields(Limits)})

    @property
    def bytes_for_runs(self) -> int | None:
        """The part of `max_memory` that runs may take. A very small limit still allows a few."""
        if not self.max_memory:
            return None
        size = max(self.max_memory - _RESERVED_BYTES, self.max_memory // 8)
        return int(size * _SHARE_WITH_TLS) if self.tls_cert else size

    def open_to_itself(self) -> "Settings":
        """A trainer beside the daemon writes from the address that it dials."""
        with contextlib.suppress(ValueError):
            own = ipaddress.ip_network(self.listen.host)
            return replace(self, allow_from=(*self.allow_from, own))
        return self


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(
    flags: Mapping[str, str | None], environ: Mapping[str, str], **defaults: Any
) -> Settings:
    """Flags, by field name, go before variables, and those before `defaults`."""
    values = dict(defaults)
    for setting in fields(Settings):
        source, text = flag_of(setting.name), flags.get(setting.name)
        if text is None:
            source = f"PERFD_{setting.name.upper()}"
            text = read_variable(environ, source) or None
        if text is not None:
            try:
                values[setting.name] = setting.metadata["parse"](text)
            except ValueError as error:
                shown = f", not {text!r}" if setting.repr else ""
                raise SettingsError(f"{source} {error}{shown}") from None
    return Settings(**values)
