"""Decides who may write, who may read, and who may read evidence."""

import contextlib
import functools
import hmac
import ipaddress
import socket
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

from perfd.server.settings import Settings


class Refusal(NamedTuple):
    status: int
    detail: str


@functools.lru_cache(maxsize=4096)
def _parsed(peer: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, bool]:
    address = ipaddress.ip_address(peer.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address, address.is_loopback


def _carries(authorization: str, token: str | None) -> bool:
    """Return whether the header has this token. The comparison takes constant time."""
    scheme, _, given = authorization.partition(" ")
    matches = token is not None and hmac.compare_digest(given.strip().encode(), token.encode())
    return matches and scheme.lower() == "bearer"


def read_refusal(settings: Settings, authorization: str) -> Refusal | None:
    """Return the reason why a request may not read, if there is one."""
    tokens = (settings.read_token, settings.token)
    if settings.read_token is None or any(_carries(authorization, token) for token in tokens):
        return None
    problem = "the token is wrong" if authorization else "this daemon needs a token for reads"
    return Refusal(401, f"{problem}: set PERFD_READ_TOKEN to the daemon's --read-token")


def refusal(
    settings: Settings, peer: str, authorization: str, *, is_a_page: bool = False
) -> Refusal | None:
    """Why a request may not write. `peer` is the socket's address, never a forwarding header's."""
    if settings.token is not None:
        if _carries(authorization, settings.token):
            return None
        token = authorization.partition(" ")[2]
        problem = "the token is wrong" if token else "this daemon needs a token"
        return Refusal(401, f"{problem}: set PERFD_TOKEN in the trainer to the daemon's --token")

    # Browsers send Origin with every POST, also from a page whose name now resolves to loopback.
    if is_a_page:
        return Refusal(
            403,
            "a web page may not write to this daemon: leave out the Origin header, or use a token",
        )
    address, is_loopback = _parsed(peer)
    if is_loopback or any(address in network for network in settings.allow_from):
        return None
    return Refusal(
        403,
        f"{address} may not write to this daemon: set the same PERFD_TOKEN in the daemon and in "
        f"the trainer. Or start the daemon with --allow-from {address}. Or reach it over loopback "
        "(from a container: --network host, or --network container:perfd)",
    )


class EvidenceRule:
    """Reading evidence takes the permission to write. Without a token, the `Host` counts too.

    A web page can point its own name at this machine, and then read from it without an `Origin`.
    That is DNS rebinding, and the request then has the page's name as its `Host`.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host_name = name = socket.gethostname().lower()
        self._names = {"localhost", name, name.partition(".")[0], settings.listen.host.lower()}
        if settings.token is None:  # the lookup may take seconds
            threading.Thread(target=self._add_full_name, name="perfd-name", daemon=True).start()

    def _add_full_name(self) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            self._names.add(socket.getfqdn().lower())

    def refusal(self, may_not_write: Refusal | None, host: str, own_address: str) -> Refusal | None:
        """`own_address` is the one that the request has arrived at."""
        if may_not_write and self._settings.token is not None:
            return Refusal(
                401,
                "this daemon shows evidence only to a client that has its token. Set PERFD_TOKEN "
                "to that token",
            )
        if may_not_write:
            return Refusal(
                403,
                "this daemon shows evidence only to clients that may write. Read it on the "
                "daemon's node, or give the daemon a token and set PERFD_TOKEN to that token",
            )
        if self._settings.token is not None or self._is_own(host, own_address):
            return None
        return Refusal(
            403,
            "the host in the URL is neither this daemon's own address nor its name. Use its IP "
            f"address, localhost or {self._host_name}, or give the daemon a token",
        )

    def _is_own(self, host: str, own_address: str) -> bool:
        with contextlib.suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name in self._names:
                return True
            address, is_loopback = _parsed(name)
            return is_loopback or address.is_unspecified or address == _parsed(own_address)[0]
        return False
