"""A daemon that serves TLS itself: its files, their renewal, and the limits on connections."""

import contextlib
import http.client
import json
import logging
import re
import shutil
import socket
import ssl
import time

import pytest

from perfd.client._transport import Connection
from perfd.protocol import SNAPSHOTS_PATH
from perfd.server.daemon import Daemon
from perfd.server.settings import Address, Settings, SettingsError, read_settings
from tests.support.certificates import Certificate, openssl
from tests.support.processes import PERFD, request, run, wait_for
from tests.support.series import Series
from tests.support.snapshots import snapshot

HALF_A_HELLO = b"\x16\x03\x01\x02\x00\x01"


@pytest.fixture
def certificate(tmp_path):
    return Certificate(tmp_path)


class Secure:
    """A daemon in this process. Its clock is `ahead` of the real one."""

    def __init__(self, stack, certificate, **settings):
        self.ahead, self.trust, self._stack = 0, certificate.trust, stack
        files = {"tls_cert": str(certificate.path), "tls_key": str(certificate.key)}
        self.daemon = Daemon(
            Settings(listen=Address("127.0.0.1", 0), **files, **settings),
            lambda: time.monotonic() + self.ahead,
            lambda: ("driver", ()),
        )
        self.daemon.start()
        stack.callback(self.daemon.stop)

    def tcp(self, data=b""):
        connection = self._stack.enter_context(socket.create_connection(self.daemon.address, 10))
        connection.sendall(data)
        return connection

    def tls(self, data):
        connection = self.trust.wrap_socket(self.tcp(), server_hostname="127.0.0.1")
        self._stack.enter_context(connection).sendall(data)
        return connection

    def client(self):
        return Connection(f"https://{self.daemon.address}", None, 10, is_own_daemon=True)

    def ask(self, path):
        connection = http.client.HTTPSConnection(*self.daemon.address, context=self.trust)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    def refusals(self):
        found = Series(self.ask("/metrics")).find("refusals_total")
        return {sample.labels["limit"]: sample.value for sample in found if sample.value}


@pytest.fixture
def secure(certificate, caplog):
    """Starts such daemons. None may log an error."""
    caplog.set_level(logging.INFO, "perfd.server")
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Secure(stack, certificate, **settings)
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("chain", "key", "cause"),
    [
        ("tls.crt", None, "needs both --tls-cert and --tls-key"),
        (None, "tls.key", "needs both --tls-cert and --tls-key"),
        ("missing", "tls.key", "cannot read --tls-cert missing: No such file"),
        ("tls.crt", ".", "cannot read --tls-key .: Is a directory"),
        ("empty", "tls.key", "--tls-cert empty is not a certificate"),
        ("tls.key", "tls.crt", "--tls-cert tls.key is not a certificate"),
        ("tls.crt", "empty", "--tls-key empty is not a private key"),
        ("tls.crt", "other.key", "--tls-key other.key is not the key of --tls-cert tls.crt"),
        ("tls.crt", "-----BEGIN PRIVATE KEY-----", "--tls-key must be the path of a file"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(certificate, tmp_path, monkeypatch, chain, key, cause):
    monkeypatch.chdir(tmp_path)
    Certificate(tmp_path, "other")
    (tmp_path / "empty").touch()
    with pytest.raises(SettingsError, match=re.escape(cause)):
        Daemon(Settings(listen=Address("127.0.0.1", 0), tls_cert=chain, tls_key=key))


def test_a_key_with_a_passphrase_gets_one_line_and_no_prompt(certificate, tmp_path):
    locked = tmp_path / "locked.key"
    openssl("pkey", "-in", certificate.key, "-aes128", "-passout", "pass:word", "-out", locked)
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", certificate.path, "--tls-key", locked]
    result = run([*PERFD, "serve", *flags], input="word\n")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "has a passphrase" in line) == (2, True)


def test_a_renewal_is_used_at_once_and_a_broken_one_is_not(secure, certificate, tmp_path, caplog):
    daemon, renewed = secure(), Certificate(tmp_path, "renewed")
    earlier = daemon.tls(b"GET /healthz HTTP/1.1\r\n")
    shutil.copy(renewed.path, certificate.path)  # its key has not arrived yet
    assert daemon.refusals() == daemon.refusals() == {}
    certificate.key.unlink()
    assert daemon.refusals() == {}
    shutil.copy(renewed.key, certificate.key)
    with pytest.raises(ssl.SSLCertVerificationError):
        daemon.refusals()
    daemon.trust = renewed.trust
    assert daemon.refusals() == {}
    earlier.sendall(b"\r\n")
    assert earlier.recv(12) == b"HTTP/1.1 200"
    mismatch, missing, loaded = caplog.messages
    assert ("is not the key" in mismatch, "keeps its old certificate" in missing) == (True, True)
    assert "loaded the new TLS certificate" in loaded


def test_plain_http_is_told_to_use_https_and_bad_peers_are_not_logged(secure, caplog):
    daemon = secure()
    status, text, _ = request(str(daemon.daemon.address), "/metrics")
    assert (status, "must start with https://" in text) == (400, True)
    assert daemon.tcp(b"\x16\x03\x01\x00\x04junk").recv(1) == b"\x15"  # an alert
    daemon.tls(b"GET /metrics HTTP/1.1\r\n\r\n").close()
    assert (daemon.refusals(), caplog.messages) == ({}, [])


def test_unfinished_handshakes_count_as_connections_and_give_way(secure):
    daemon = secure(max_connections=5)
    idle = [daemon.tcp(HALF_A_HELLO * (number % 2)) for number in range(50)]
    assert all(map(is_closed, idle[:13]))
    assert daemon.refusals() == {"connections": 14}


def test_unfinished_handshakes_are_held_to_the_cap_on_memory(secure, monkeypatch):
    monkeypatch.setattr("perfd.server.connections.MAX_BUFFERED_BYTES", 2**20)
    daemon = secure()
    halted = [daemon.tcp(HALF_A_HELLO) for _ in range(30)]
    assert (is_closed(halted[1]), daemon.refusals().keys()) == (True, {"buffers"})


def test_slow_handshakes_senders_and_readers_are_cut_off(secure):
    daemon = secure()
    stages = [{"name": "模" * 250 + str(n), "done": 1, "seconds": 1} for n in range(16)]
    with contextlib.closing(daemon.client()) as trainer:
        for rank in range(250):  # for a reply that the kernel's buffers do not hold
            trainer.request(SNAPSHOTS_PATH, snapshot("job", 1, rank=rank, world=250, stages=stages))
    path = "/api/v1/runs?sources=true"
    assert len(json.loads(daemon.ask(path))["runs"][0]["ranks"]) == 250
    deaf = daemon.tls(b"GET %b HTTP/1.1\r\n\r\n" % path.encode())
    assert deaf.recv(4) == b"HTTP"
    silent, halted, slow = daemon.tcp(), daemon.tcp(HALF_A_HELLO), daemon.tls(b"POST /api")
    daemon.ask("/healthz")
    daemon.ahead += 61
    assert (is_closed(silent), is_closed(halted), slow.recv(12)) == (True, True, b"HTTP/1.1 408")
    daemon.ahead += 400  # the run expires, which makes the scrape small
    assert daemon.refusals() == {"slow_sender": 2, "slow_reader": 1}


def test_the_client_repeats_a_request_on_a_connection_that_the_daemon_has_closed(secure):
    daemon = secure()
    with contextlib.closing(daemon.client()) as connection:
        connection.request("/healthz")
        (served,) = daemon.daemon._server.server_state.connections
        served.loop.call_soon_threadsafe(served.transport.abort)
        wait_for(lambda: not daemon.daemon._server.server_state.connections)
        assert connection.request(SNAPSHOTS_PATH, snapshot("job", 1))["result"] == "accepted"


def test_tls_leaves_less_of_the_memory_limit_to_runs():
    plain, with_tls = (
        read_settings({"max_memory": "256Mi", "tls_cert": path}, {}) for path in (None, "tls.crt")
    )
    assert with_tls.bytes_for_runs / plain.bytes_for_runs == pytest.approx(0.7)
