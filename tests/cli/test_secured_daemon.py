"""The commands, a trainer and Prometheus, against a daemon with TLS and both tokens."""

import json
import re
import signal
import sys

import pytest

from perfd.cli import main
from perfd.client._transport import Connection
from tests.support.certificates import HOW_TO_TRUST, Certificate, openssl
from tests.support.processes import (
    PERFD,
    ROOT,
    Served,
    Simulator,
    free_port,
    python_command,
    run,
    wait_for,
)
from tests.support.prometheus import Prometheus
from tests.support.snapshots import crashed

READ, WRITE = {"PERFD_READ_TOKEN": "s3cret-reader"}, {"PERFD_TOKEN": "s3cret-writer"}
TRAINER = python_command("import perfd; perfd.client.init('job'); perfd.client.report(1, 5)")


class SecuredPrometheus(Prometheus):
    def __init__(self, folder, daemon):
        super().__init__(folder)  # it has no targets yet
        job = {
            "job_name": "perfd",
            "scrape_interval": "100ms",
            "scheme": "https",
            "tls_config": {"ca_file": str(daemon.certificate.path)},
            "authorization": {"credentials": READ["PERFD_READ_TOKEN"]},
            "static_configs": [{"targets": [daemon.address]}],
        }
        self._config = folder / "prometheus.yml", json.dumps({"scrape_configs": [job]})

    def __enter__(self):
        super().__enter__()
        self._config[0].write_text(self._config[1])
        self.process.send_signal(signal.SIGHUP)
        return self


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    certificate = Certificate(folder)
    daemon = Served(folder / "log", env=certificate.env | READ | WRITE)
    try:
        daemon.wait_until_listening()
        daemon.certificate = certificate
        daemon.env["SSL_CERT_FILE"] = str(certificate.path)
        connection = Connection(daemon.url, WRITE["PERFD_TOKEN"], 10, is_own_daemon=True)
        connection.request("/api/v1/snapshots", crashed("crashed", "attend"))
        connection.close()
        yield daemon
    finally:
        daemon.kill()
    assert ("Traceback" in daemon.log, "s3cret" in daemon.log) == (False, False)


@pytest.fixture(scope="module", autouse=True)
def prometheus(secured, tmp_path_factory):
    """It starts before the first test, because it takes 5 s to find its target."""
    with SecuredPrometheus(tmp_path_factory.mktemp("prometheus"), secured) as server:
        yield server


@pytest.fixture
def perfd(secured, monkeypatch, capfd, caplog):
    """Runs a command in this process, which is quicker than starting one."""
    caplog.set_level("WARNING", "perfd")  # so that the level is restored after `perfd doctor`

    def command(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in (secured.env | variables).items():
                patch.setenv(name, value)
            patch.setattr("perfd.cli._checks._gpus", lambda *_: iter(()))
            status = main(arguments)
        said = " ".join("".join(capfd.readouterr()).split())
        assert "s3cret" not in said
        return status, said

    return command


def test_top_reads_with_either_token_and_says_when_it_has_none(perfd):
    for tokens, has_evidence in (
        (READ, False),
        (WRITE, True),
        (READ | {"PERFD_TOKEN": "x"}, False),
    ):
        status, said = perfd("top", "--json", **tokens)
        assert (status, '"crashed"' in said, "attend" in said) == (0, True, has_evidence)
    status, said = perfd("top", "--once")
    assert (status, "refuses: HTTP 401" in said, "set PERFD_READ_TOKEN" in said) == (1, True, True)


def test_stacks_needs_the_write_token(perfd):
    status, said = perfd("stacks", **READ, **WRITE)
    assert (status, "attend" in said) == (0, True)
    for tokens, missing in (({}, "set PERFD_READ_TOKEN"), (READ, "Set PERFD_TOKEN")):
        status, said = perfd("stacks", **tokens)
        assert (status, missing in said, "attend" in said) == (1, True, False)


def test_doctor_names_what_is_missing(perfd, secured):
    assert perfd("doctor", **WRITE)[0] == 0
    assert "refuses reads" not in perfd("doctor", **READ)[1]
    for variables, fix in (
        ({}, "Set PERFD_READ_TOKEN"),
        ({"PERFD_URL": secured.address}, "Use https:// in the URL"),
        ({"SSL_CERT_FILE": "/dev/null"}, HOW_TO_TRUST),
    ):
        status, said = perfd("doctor", **variables)
        assert (status, fix in said) == (1, True), said


@pytest.mark.parametrize("command", [("top", "--once"), ("stacks",), ("simulate", "--url")])
def test_a_tls_error_gets_its_fix_and_is_not_called_a_missing_daemon(
    perfd, secured, serve, command
):
    for url, variables, fix in (
        (secured.url, {"SSL_CERT_FILE": "/dev/null"}, HOW_TO_TRUST),
        (f"http://{secured.address}", {}, "Use https:// in the URL"),
        (f"https://{serve().address}", {}, "Use http:// in the URL"),
    ):
        status, said = perfd(*command, url, **variables)
        assert (status != 0, fix in said) == (True, True), said
        assert not re.search("no daemon answers|does not answer|perfd serve", said), said


def test_a_certificate_for_another_host_needs_another_host_name(perfd, serve, tmp_path):
    certificate = Certificate(tmp_path, names="DNS:node1")
    url = serve(env=certificate.env).url
    said = perfd("top", "--once", url, SSL_CERT_FILE=str(certificate.path))[1]
    assert "Use a host name that is in the daemon's certificate" in said


def test_an_expired_certificate_is_to_be_renewed(perfd, serve, tmp_path):
    certificate, expired = Certificate(tmp_path), str(tmp_path / "expired.crt")
    signed = ("-in", certificate.path, "-signkey", certificate.key)
    openssl("x509", *signed, "-days", "0", "-out", expired)  # it ends in the second that it starts
    daemon = serve(env=certificate.env | {"PERFD_TLS_CERT": expired})
    wait_for(lambda: "Renew" in perfd("top", "--once", daemon.url, SSL_CERT_FILE=expired)[1])


def test_serve_refuses_one_token_for_both(perfd):
    status, said = perfd("serve", "--listen=127.0.0.1:0", "--token=a", "--read-token=a")
    assert (status, "must differ" in said) == (2, True)


def perfd_run(folder, env, *flags, arguments=()):
    summary = folder / "summary.json"
    options = ["--no-attach", "--records", folder, "--summary", summary, *flags]
    result = run([*PERFD, "run", *options, "--", *TRAINER, *arguments], env)
    assert result.returncode == 0, result.stderr
    assert [each["trained_tokens"] for each in json.loads(summary.read_text())["runs"]] == [5]
    return result.stderr


def test_a_trainer_under_perfd_run_reports_over_tls(secured, tmp_path):
    assert f"using the daemon at {secured.url}" in perfd_run(tmp_path, secured.env | WRITE)


def test_run_says_how_to_trust_a_certificate_and_trains_with_a_private_daemon(secured, tmp_path):
    said = perfd_run(tmp_path, secured.env | WRITE | {"SSL_CERT_FILE": "/dev/null"})
    assert f"{HOW_TO_TRUST}. perfd starts a private daemon instead" in said
    assert "no daemon answers" not in said


def test_run_needs_no_read_token_and_never_stores_one(serve, tmp_path):
    daemon, token = serve(env=READ), READ["PERFD_READ_TOKEN"]
    said = perfd_run(tmp_path, daemon.env, "--read-token", token, arguments=[token])
    assert f"using the daemon at {daemon.url}\n" in said
    assert [token in path.read_text() for path in tmp_path.glob("*.json")] == [False, False]
    assert f"using the daemon at {daemon.url}\n" in perfd_run(tmp_path, daemon.env)


def test_the_private_daemon_of_run_uses_no_tls(tmp_path):
    env = {"PERFD_URL": f"127.0.0.1:{free_port()}", "PERFD_TLS_CERT": "/nowhere"}
    assert "ignores PERFD_TLS_CERT" in perfd_run(tmp_path, env)


def test_the_images_health_check_needs_no_trust_and_no_token(secured):
    env = secured.certificate.env | {"PERFD_LISTEN": secured.address}
    result = run([sys.executable, ROOT / "deploy/docker/healthcheck.py"], env)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_simulator_feeds_daemons_whose_certificate_has_another_name(tmp_path):
    env = Certificate(tmp_path, names="DNS:perfd.example").env | READ
    simulator = Simulator(tmp_path / "log", "--listen=127.0.0.1:0", "--nodes=3", env=env)
    try:
        url = re.search(r"is at (https://\S+)", simulator.log())[1]
        connection = Connection(url, READ["PERFD_READ_TOKEN"], 10, is_own_daemon=True)
        assert wait_for(lambda: connection.request("/api/v1/runs?ranks=false")["runs"])
        connection.close()
    finally:
        simulator.stop()


def test_prometheus_scrapes_over_tls_with_the_read_token(prometheus):
    assert wait_for(lambda: prometheus.query("up")) == [1]
    assert prometheus.query('perfd_run_trained_tokens{run="crashed"}') == [11 * 4096]
