"""IPv6, TLS in front of the daemon, and what is written about a token."""

import contextlib
import socket
import ssl
import threading

import pytest

from tests.support.certificates import HOW_TO_TRUST
from tests.support.processes import require, run, run_python
from tests.support.snapshots import snapshot

TRAINER = "import perfd; perfd.client.report(1, 5); perfd.client.finish()"
ENV = {"PERFD_RUN": "job", "PERFD_PEAK_TFLOPS": 1}


@pytest.mark.parametrize(
    ("listen", "host"), [("[::1]", "[::1]"), ("[::]", "[::1]"), ("[::]", "127.0.0.1")]
)
def test_a_trainer_reaches_a_daemon_on_ipv6(serve, listen, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    daemon = serve(listen=f"{listen}:0")
    daemon.address = f"{host}:{daemon.address.rpartition(':')[2]}"
    assert run_python(TRAINER, {**ENV, "PERFD_URL": daemon.address}).stderr == ""
    assert daemon.runs()["job"]["trained_tokens"] == 5


@contextlib.contextmanager
def tls_proxy(folder, address):
    """Yields its URL and its certificate."""
    require("openssl")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=perfd"
    flags = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    assert run([*command.split(), *flags]).returncode == 0
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def forward(listener):
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ssl.SSLError, ConnectionError):
                    outer = context.wrap_socket(listener.accept()[0], server_side=True)
                    with outer, socket.create_connection(address.split(":")) as inner:
                        while data := outer.recv(1 << 16):
                            inner.sendall(data)
                            if data.endswith(b"}"):
                                outer.sendall(inner.recv(1 << 16))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=forward, args=(listener,), daemon=True).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}", certificate
        listener.shutdown(socket.SHUT_RDWR)


def test_a_trainer_reaches_a_daemon_behind_tls_only_if_it_trusts_the_certificate(serve, tmp_path):
    daemon = serve("--token", "s3cret")
    with tls_proxy(tmp_path, daemon.address) as (url, certificate):
        env = {**ENV, "PERFD_URL": url, "PERFD_TOKEN": "s3cret"}
        assert "CERTIFICATE_VERIFY_FAILED" in run_python(TRAINER, env).stderr
        assert daemon.runs() == {}
        assert run_python(TRAINER, {**env, "SSL_CERT_FILE": certificate}).stderr == ""
    assert daemon.runs()["job"]["trained_tokens"] == 5


def test_after_a_certificate_error_the_log_says_how_to_trust_the_daemon(serve, tmp_path):
    with tls_proxy(tmp_path, serve().address) as (url, _):
        log = run_python(TRAINER, {**ENV, "PERFD_URL": url}).stderr
    assert f"cannot connect to {url}" in log
    assert HOW_TO_TRUST in log
    assert "no daemon answers" not in log
    assert "perfd serve" not in log


def test_with_https_to_a_daemon_without_tls_the_log_says_to_use_http(serve):
    log = run_python(TRAINER, {**ENV, "PERFD_URL": f"https://{serve().address}"}).stderr
    assert "That port does not use TLS. Use http:// in the URL" in log
    assert "perfd serve" not in log


def test_no_token_is_written_anywhere(serve):
    daemon = serve("--token", "s3cret", "--allow-from", "10.0.0.0/8")
    written = [daemon.post(snapshot("job", 1), Authorization="Bearer s3cret-too")]
    code = f"{TRAINER}; print(perfd.client._default.session.options)"
    for token in ("s3cret", "s3cret-too", "s3cret with spaces"):
        result = run_python(code, {**ENV, "PERFD_URL": daemon.url, "PERFD_TOKEN": token})
        written += [result.stdout, result.stderr]
    written += [daemon.get(path) for path in ("/api/v1/runs?sources=true", "/healthz")]
    written += [daemon.scrape().samples, daemon.log]
    assert "the token is wrong" in str(written)
    assert "s3cret" not in str(written)
