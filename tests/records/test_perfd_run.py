"""The records, the summary and the gate of real `perfd run` processes."""

import json
import os
import random
import resource
import shlex
import signal
import stat
import subprocess
import time

import pytest
from pytest import approx

from tests.support.processes import PERFD, environment, python_command, run, wait_for
from tests.support.snapshots import snapshot

# Posts the snapshots in its first argument, and exits with the second.
SEND = """
import json, os, sys, urllib.request
for snapshot in json.loads(sys.argv[1]):
    body = json.dumps(snapshot | {"tag": os.environ["PERFD_TAG"]}).encode()
    url = os.environ["PERFD_URL"] + "/api/v1/snapshots"
    headers = {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, body, headers))
sys.exit(int(sys.argv[2]))
"""
ENDLESS = """
import itertools, os, time, perfd
perfd.client.init(f"job-{os.getpid()}", peak_tflops=1)
for step in itertools.count(1):
    time.sleep(0.005)
    perfd.client.report(step, 10, 1e9)
"""


@pytest.fixture
def perfd_run(daemon, perfd, request):
    def call(*flags, runs=({},), code=0, more=(), **options):
        names = (f"{request.node.name}-{number}" for number in range(len(runs)))
        sent = [
            snapshot(name, 10, status="finished") | each
            for name, each in zip(names, runs, strict=True)
        ]
        command = [*python_command(SEND), json.dumps(sent), str(code), *more]
        return run([*PERFD, "run", *map(str, flags), "--", *command], daemon.env, **options)

    return call


def test_the_summary_ends_with_a_command_that_shows_the_report(perfd_run, perfd, tmp_path):
    result = perfd_run(
        "--summary", tmp_path / "s.json", runs=[{"attention": "causal", "devices": 4}]
    )
    summary = json.loads((tmp_path / "s.json").read_text())
    hours = approx(4 * summary["wall_seconds"] / 3600, abs=1e-6)
    assert (summary["runs"][0]["device_hours"], summary["runs"][0]["attention"]) == (
        hours,
        "causal",
    )
    assert "attention  causal" in result.stderr
    assert " device-hours" in result.stderr

    label, program, *arguments = result.stderr.splitlines()[-1].split()
    assert (label, program) == ("report", "perfd")
    report = json.loads(perfd(*arguments, "--json").out)
    assert (report["device_hours"], report["runs"][0]["exit_code"]) == (hours, 0)
    assert json.loads(perfd("report", tmp_path / "s.json", "--json").out)["device_hours"] == hours
    (path,) = perfd.folder.iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_flags_choose_the_folder_or_none(perfd_run, perfd, tmp_path):
    assert "perfd report" not in perfd_run("--no-records").stderr
    result = perfd_run("--records", tmp_path / "a b/c")
    (path,) = (tmp_path / "a b/c").iterdir()
    assert result.stderr.endswith(f"perfd report '{path}'\n")
    assert ("perfd ignores" in result.stderr, perfd.folder.exists()) == (False, False)


def test_each_trial_of_a_sweep_has_a_record_with_its_own_time(perfd_run, perfd):
    perfd_run(runs=[{}, {}, {}])
    runs = json.loads(perfd("runs", "--json").out)["runs"]
    assert [(run["state"], run["wall_seconds"]) for run in runs] == [
        ("finished", approx(11, abs=0.01))
    ] * 3


def test_a_run_that_the_script_takes_over_leaves_no_record(daemon, perfd):
    """The second snapshot waits until the first one's run is in the record."""
    counted = snapshot("counted", 5, automatic=True)
    own = snapshot("own", 5, takes_over="counted", status="finished")
    first, second = (
        shlex.join([*python_command(SEND), json.dumps([s]), "0"]) for s in (counted, own)
    )
    wait = f"""until grep -qs '"run":"counted"' {perfd.folder}/*; do sleep 0.05; done"""
    result = run([*PERFD, "run", "--", "sh", "-c", f"{first}; {wait}; {second}"], daemon.env)
    assert "perfd: counted" not in result.stderr
    assert [run["run"] for run in json.loads(perfd("runs", "--json").out)["runs"]] == ["own"]


def test_a_command_that_fails_before_it_trains_has_a_record_too(perfd_run, perfd):
    assert perfd_run(runs=[], code=7).returncode == 7
    assert perfd("report").out.startswith("The command failed\n")
    assert "exit code 7" in perfd.out


def test_no_secret_is_stored(perfd_run, perfd, tmp_path):
    failure = {"exception": "OSError", "message": "hunter2hunter2 was refused"}
    runs = [{"status": "failed", "failure": failure}]
    (summary := tmp_path / "s.json").touch(0o600)
    perfd_run(
        "--summary",
        summary,
        "--log",
        log := tmp_path / "log.jsonl",
        runs=runs,
        more=["--hf-token", "hunter2hunter2", "--lr", "3e-4", "\udcff"],
    )
    (path,) = perfd.folder.iterdir()
    assert b"hunter2" not in path.read_bytes() + summary.read_bytes() + log.read_bytes()
    assert "OSError: *** was refused" in log.read_text()
    assert stat.S_IMODE(summary.stat().st_mode) == 0o600
    assert "--hf-token '***' --lr 3e-4" in perfd("report").out
    assert "OSError: *** was refused" in perfd.out


@pytest.mark.parametrize(
    ("limit", "runs", "code", "expected", "text"),
    [
        ("0.39", [{}], 0, 0, "--min-mfu 39% passed"),
        ("41%", [{}], 0, 3, "has an MFU of 40%"),
        ("0.3", [{}, {"device_name": "Acme"}], 0, 3, "has no MFU. No bf16 peak is known"),
        ("0", [], 0, 3, "nothing was measured"),
        ("0.5", [{}], 9, 9, "--min-mfu 50% failed"),
        ("30", [{}], 0, 2, "a percentage such as 30%"),
    ],
    ids=range(6),
)
def test_the_gate(perfd_run, limit, runs, code, expected, text):
    result = perfd_run("--min-mfu", limit, runs=runs, code=code)
    assert (result.returncode, text in result.stderr.splitlines()[-1]) == (expected, True)


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(
    ("folder", "limit", "cause"),
    [
        ("/proc/perfd", None, "No such file"),
        ("/dev/null", None, "it is a file"),
        (None, no_room, "File too large"),
    ],
)
def test_a_disk_that_fails_costs_one_warning(perfd_run, tmp_path, folder, limit, cause):
    result = perfd_run("--records", folder or tmp_path, preexec_fn=limit)
    assert (result.returncode, result.stderr.count("cannot save"), cause in result.stderr) == (
        0,
        1,
        True,
    )
    assert ("MFU        40%" in result.stderr, "perfd report" in result.stderr) == (True, False)
    assert list(tmp_path.iterdir()) == []


def test_a_summary_goes_through_a_link_and_to_a_redirected_stream(perfd_run, tmp_path):
    (target := tmp_path / "target.json").write_text("stale")
    (link := tmp_path / "link.json").symlink_to(target)
    perfd_run("--summary", link)
    assert (link.is_symlink(), json.loads(target.read_text())["exit_code"]) == (True, 0)
    with target.open("w") as file:
        perfd_run("--summary", f"/dev/fd/{file.fileno()}", code=4, pass_fds=[file.fileno()])
    assert json.loads(target.read_text())["exit_code"] == 4


def test_a_launch_that_cannot_start_leaves_no_stale_summary(tmp_path, daemon):
    for arguments in (["--", "no-such-trainer"], ["--window", "soon", "--", "true"]):
        (path := tmp_path / "s.json").write_text("stale")
        assert run([*PERFD, "run", "--summary", path, *arguments], daemon.env).returncode
        assert not path.exists()


def test_a_kill_at_any_moment_leaves_a_record_that_opens_and_no_stale_summary(
    daemon, perfd, tmp_path
):
    """A record is saved about every 20 ms here, and this test reads it while that goes on."""
    chance, summary, steps = random.Random(19), tmp_path / "s.json", []
    env = environment(daemon.env, PERFD_INTERVAL=0.02)
    for number in range(16):
        folder = tmp_path / str(number)
        summary.write_text('{"exit_code": 0}')
        command = [*PERFD, "run", "--records", folder, "--summary", summary, "--"]
        with subprocess.Popen(
            [*command, *python_command(ENDLESS)], env=env, start_new_session=True
        ) as process:
            try:
                (path,) = wait_for(lambda folder=folder: list(folder.glob("*.json")), every=0.001)
                if number % 2:
                    wait_for(
                        lambda path=path: json.loads(path.read_bytes())["summary"], every=0.001
                    )
                until = time.monotonic() + chance.uniform(0, 0.3)
                while time.monotonic() < until:
                    json.loads(path.read_bytes())
            finally:
                os.killpg(process.pid, signal.SIGKILL)
        (report,) = json.loads(perfd("report", "--records", folder, "--json").out)["runs"]
        assert (report["state"], report["ended"], report["exit_code"]) == (
            "did_not_end",
            False,
            None,
        )
        assert "did not end" in perfd("report", path).out.splitlines()[0]
        assert (perfd.err, summary.exists()) == ("", False)
        steps.append(report["step"])
    assert all(steps[1::2])
