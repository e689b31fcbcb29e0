import os

import pytest

from perfd.cli import _checks
from tests.support.processes import H100, PERFD, ROOT, run
from tests.support.snapshots import post, snapshot
from tests.support.stubs import Stub


def doctor(url, *flags, env=(), **variables):
    """Its exit status, and its output as one line."""
    result = run([*PERFD, "doctor", *flags], {"PERFD_URL": url, **dict(env), **variables})
    assert result.stderr == ""
    assert result.stdout.count("FAIL") <= result.stdout.count("Fix: ")
    assert result.stdout.replace("\n", "").isprintable()
    return result.returncode, " ".join(result.stdout.split())


def test_on_a_healthy_node_there_is_nothing_to_fix(serve, driver):
    daemon = serve(env=driver.set(count=2))
    post(daemon.address, snapshot("job", 10))
    launcher = {"RANK": 9, "WORLD_SIZE": 16, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 8}
    status, said = doctor(daemon.url, env=driver.env, PERFD_RUN="job", **launcher)
    assert (status, said.endswith("Nothing to fix.")) == (0, True)
    for words in (
        "Rank 9 of 16",
        "The run is named job.",
        "The daemon accepts reports from this machine.",
        "job is running, at an MFU of 40.0%.",
        f"GPU 1 is {H100}: 989.4 TFLOP/s in bf16, from the built-in table.",
    ):
        assert words in said
    assert daemon.scrape()("snapshots_total", result="accepted") == 1


def test_no_daemon_is_a_failure_with_its_fix():
    with Stub("down") as stub:
        status, said = doctor(stub.url)
    assert status == 1
    assert f"FAIL No daemon answers at {stub.url}" in said
    assert "Fix: Start `perfd serve`" in said


@pytest.mark.parametrize(("token", "expected"), [("", 1), ("mistaken", 1), ("secret", 0)])
def test_it_says_whether_writes_are_taken_and_shows_no_token(serve, token, expected):
    status, said = doctor(serve("--token", "secret").url, PERFD_TOKEN=token)
    assert (status, "Fix: Set PERFD_TOKEN" in said) == (expected, bool(expected))
    assert "secret" not in said
    assert "mistaken" not in said


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("PERFD_PEAK_TFLOP", "989", "Did you mean PERFD_PEAK_TFLOPS?"),
        ("perfd_run", "job", "Did you mean PERFD_RUN?"),
        ("PERFD_\x1b[31m", "x", r"no variable named PERFD_\x1b[31m"),
        ("PERFD_SHARED_BY", "two", "Correct or unset PERFD_SHARED_BY."),
        ("PERFD_WINDOW", "30s", "PERFD_WINDOW must be a number of seconds"),
        ("PERFD_DISABLED", "1", "nothing is sent"),
        ("PERFD_PEAKS", "missing.toml", "missing.toml"),
    ],
)
def test_a_mistyped_variable_is_named(daemon, name, value, words):
    status, said = doctor(daemon.url, **{name: value})
    assert (status, words in said, said.endswith("1 to fix.")) == (1, True, True), said


def test_the_variables_that_kubernetes_sets_for_a_service_are_no_mistake(daemon):
    service = {"PERFD_PORT": "tcp://10.0.0.1:9473", "PERFD_SERVICE_HOST": "10.0.0.1"}
    assert doctor(daemon.url, **service)[0] == 0


def test_an_unknown_gpu_fails_until_a_peaks_file_names_it(daemon, driver, tmp_path):
    env = driver.set(count=1, name="Acme 9000")
    status, said = doctor(daemon.url, env=env)
    assert (status, "FAIL GPU 0 is Acme 9000" in said) == (1, True)
    (peaks := tmp_path / "peaks.toml").write_text('["Acme 9000"]\nbf16 = 123\n')
    status, said = doctor(daemon.url, "--peaks", peaks, env=env)
    assert (status, "123 TFLOP/s in bf16, from the peaks file." in said) == (0, True)


def test_an_old_binding_is_named_with_what_it_costs(daemon, driver, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pynvml\ndel pynvml.nvmlMemory_v2\n")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    status, said = doctor(daemon.url, env=driver.set(count=1), PYTHONPATH=path)
    assert (status, f"GPU 0 is {H100}" in said) == (0, True)
    assert "is too old to read: reserved memory (it is counted as used). Fix: Run `pip" in said


def test_a_driver_that_does_not_match_its_library_is_told_apart(daemon, driver):
    status, said = doctor(daemon.url, env=driver.set(init_error=18))
    assert (status, "Fix: The driver was upgraded" in said) == (1, True)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"mfu": 0}, "no valid flops"),
        ({"device_name": "A. B"}, '"A. B". Fix: Give'),
        ({"mfu": 3.2}, "320"),
    ],
)
def test_it_says_why_a_live_run_has_no_sound_mfu(daemon, request, fault, words):
    post(daemon.address, snapshot(request.node.name, 10, **fault))
    status, said = doctor(daemon.url, PERFD_RUN=request.node.name)
    assert (status, words in said.partition("FAIL")[2]) == (1, True)


def test_a_launchers_variables_that_would_be_ignored_are_named(daemon):
    status, said = doctor(daemon.url, RANK=5, WORLD_SIZE=2, PERFD_RUN="none")
    assert (status, "RANK=5 and WORLD_SIZE=2 are ignored" in said) == (1, True)


@pytest.mark.parametrize(
    ("fields", "verdict", "fix"),
    [
        ({"absent_codes": {"mfu_ratio": "too_early"}}, "note", ""),
        ({"absent_codes": {"mfu_ratio": "no_flops"}}, "FAIL", "Pass flops to report()"),
        # An older daemon sends no codes.
        ({}, "note", ""),
        ({"tokens_per_second": 5}, "FAIL", "Pass flops to report()"),
        ({"findings": [{"kind": "duplicate_rank"}]}, "FAIL", "Try again"),
    ],
)
def test_it_goes_by_a_reasons_code_and_not_by_its_words(fields, verdict, fix):
    run = dict.fromkeys(("mfu_ratio", "tokens_per_second", "model_flops_per_second"))
    run |= {"run": "job", "state": "paused", "findings": [], "absent": {"mfu_ratio": "New words."}}
    check = _checks._run(run | fields)
    assert (check.verdict, check.fix.startswith(fix)) == (verdict, True)
