"""Loads the daemon's TLS certificate, and loads it again when its files change."""

import logging
import os
import ssl
from typing import NoReturn

from perfd.server.settings import Settings, SettingsError

_logger = logging.getLogger("perfd.server")

# OpenSSL gives the second reason if the key is of another type than the certificate.
_MISMATCHES = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


class Certificate:
    """A certificate and its key. Raises SettingsError if they cannot be used at the start."""

    def __init__(self, chain_path: str, key_path: str) -> None:
        self._chain_path, self._key_path = chain_path, key_path
        self._loaded = self._versions()
        self._context = self._load()
        self._problem: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Certificate | None":
        """Return the certificate that the settings name, or None if TLS is off."""
        if settings.tls_cert and settings.tls_key:
            return cls(settings.tls_cert, settings.tls_key)
        if settings.tls_cert or settings.tls_key:
            raise SettingsError("TLS needs both --tls-cert and --tls-key, but only one is set")
        return None

    def context(self) -> ssl.SSLContext:
        """Return the context for a new connection. A broken renewal keeps the old certificate."""
        try:
            if (versions := self._versions()) != self._loaded:
                self._context, self._loaded = self._load(), versions
                _logger.info("loaded the new TLS certificate from %s", self._chain_path)
            self._problem = None
        except SettingsError as error:
            if str(error) != self._problem:
                _logger.warning("%s. The daemon keeps its old certificate", error)
            self._problem = str(error)
        return self._context

    def _versions(self) -> tuple[object, object]:
        return _version("--tls-cert", self._chain_path), _version("--tls-key", self._key_path)

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        try:
            context.load_cert_chain(self._chain_path, self._key_path, self._refuse_passphrase)
        except OSError as error:
            raise SettingsError(self._cause(error)) from None
        return context

    def _refuse_passphrase(self) -> NoReturn:
        """Without this callback, OpenSSL would ask on the terminal."""
        raise SettingsError(f"--tls-key {self._key_path} has a passphrase: give a key without one")

    def _cause(self, error: OSError) -> str:
        """Name the file at fault. OpenSSL says only "PEM lib" for either file."""
        chain, key = f"--tls-cert {self._chain_path}", f"--tls-key {self._key_path}"
        reason = getattr(error, "reason", None)
        if reason in _MISMATCHES:
            return f"{key} is not the key of {chain}"
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(self._chain_path)
        except OSError:
            return f"{chain} is not a certificate in PEM format"
        if reason or not isinstance(error, ssl.SSLError):
            return f"cannot use {chain} with {key}: {reason or error.strerror}"
        return f"{key} is not a private key in PEM format"


def _version(flag: str, path: str) -> object:
    """Return a value that changes when the file does. Raise SettingsError if it is unreadable."""
    if "-----BEGIN" in path:  # the usual message would put a private key into the log
        raise SettingsError(f"{flag} must be the path of a file, and not its content")
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
    except OSError as error:
        raise SettingsError(f"cannot read {flag} {path}: {error.strerror}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
