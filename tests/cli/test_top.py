import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios

import pytest
from pytest import approx
from rich.cells import cell_len
from rich.console import Console

from perfd.cli._screen import screen
from tests.support.processes import PERFD, Simulator, environment, run, wait_for
from tests.support.snapshots import ODD_NAMES, post, post_cancelled_run, snapshot, with_phases
from tests.support.stubs import Stub


def top(*arguments, returncode=0, **env):
    result = run([*PERFD, "top", *arguments], {"COLUMNS": 80, "PYTHONUTF8": 1, **env})
    assert (result.returncode, result.stderr) == (returncode, "")
    return result.stdout


def as_json(*arguments, **options):
    return json.loads(top("--json", *arguments, **options))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """At minute 20, GPU 3 of node 1 is too hot, and GPU 7 of node 4 is lost."""
    log = tmp_path_factory.mktemp("simulate") / "log"
    simulator = Simulator(log, "--listen", "127.0.0.1:0", "--skip", "20")
    addresses = list(simulator.nodes.values())
    wait_for(lambda: [r for r in as_json(*addresses)["runs"] if r["local_devices"] == 24])
    yield addresses
    simulator.stop()


def test_it_shows_a_run_in_plain_text_when_piped(serve):
    daemon = serve()
    spent = {"startup": 1, "step": 8, "data": 2}
    body = snapshot("job", 10, total_steps=131, spent=spent)
    body["timed"]["data_seconds"] = 2
    post(daemon.address, body)
    lines = top(PERFD_URL=daemon.url, FORCE_COLOR=1).split("\n\n")[1].splitlines()
    assert lines[0] == "job  running  step 11, 1 x NVIDIA H100 80GB HBM3"
    assert re.fullmatch(r"MFU 40.0% ▇+  4,096 tokens/s  ETA 2 min  goodput 73%", lines[1])
    assert lines[2] == "#" * 32 + "d" * 16 + "." * 32
    assert lines[3] == "Since warm-up:  # model 40.0%  d data 20.0%  . unused 40.0%"


def test_it_shows_the_largest_causes_and_phases_and_when_no_rank_is_compared(serve):
    daemon = serve()
    post(daemon.address, with_phases("job", 10, "\x1b[31m[bold]x", world=2))
    lines = [line.strip() for line in top(daemon.url, COLUMNS=120).splitlines()]
    name = r"\x1b[31m[bold]x"
    assert f"Unused:  {name} 30.0%  optimizer 20.0%  kernels 10.0%" in lines
    assert f"Step:  backward 30.0%  {name} 30.0%  forward 20.0%  optimizer 20.0%" in lines
    assert "MFU 40.0% (57.1% in updates)" in "\n".join(lines)  # 0.4 / 0.7
    assert any("cannot tell whether a rank is slow" in line for line in lines)


def test_with_no_run_it_shows_the_line_to_add(serve):
    assert "perfd.client.report(step, tokens, flops)" in top(serve().address)


def test_several_daemons_are_shown_as_the_whole_run(cluster):
    seen = as_json(*cluster, "--run", "simulated-pretrain")
    (whole,) = seen["runs"]
    assert (seen["version"], seen["simulated"], whole["coverage_ratio"]) == (1, True, 1)
    assert whole["mfu_ratio"] == approx(0.28, rel=0.02)
    assert sorted(rank["rank"] for rank in whole["ranks"]) == list(range(24))
    assert (len(seen["gpus"]), seen["gpus"][0]["trouble"]) == (24, ["slowed by heat"])

    text = top(*cluster)
    assert text.startswith("perfd top  4 of 4 daemons answer  simulated\n")
    assert "lost" in text.partition("\nGPUs")[2].splitlines()[2]
    assert max(map(cell_len, text.splitlines())) <= 80


def test_a_daemon_that_does_not_answer_is_marked_and_the_rest_is_shown(cluster):
    with Stub("down") as stub:
        text = top(*cluster[:2], stub.url, returncode=1)
    assert f"x {stub.url} does not answer" in text
    assert "scaled from 16 of the run's 24 devices" in text


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text(serve, encoding):
    daemon = serve()
    for name in ODD_NAMES:
        post(daemon.address, snapshot(name, 10, host=name, device_name=name))
    text = top(daemon.address, PYTHONIOENCODING=encoding)
    for shown in ODD_NAMES.values():
        assert f"\n{shown.encode(encoding, 'backslashreplace').decode()}  running" in text
    assert text.replace("\n", "").isprintable()
    assert encoding == "ascii" or max(map(cell_len, text.splitlines())) <= 80
    assert {each["run"] for each in as_json(daemon.address)["runs"]} == set(ODD_NAMES)


@pytest.mark.parametrize("url", ["ftp://node", "node:port", "http://user:secret@node"])
def test_a_wrong_url_is_one_line(url):
    result = run([*PERFD, "top", url])
    assert result.returncode == 2
    assert "must look like HOST" in result.stderr
    assert "secret" not in result.stderr


def test_512_ranks_fit_a_small_terminal_with_the_worst_first_until_q(serve):
    daemon = serve()
    for rank in range(512):
        status = "failed" if rank == 300 else "running"
        post(daemon.address, snapshot("job", 10, rank=rank, world=512, status=status))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before = termios.tcgetattr(theirs)
    env = environment(TERM="xterm-256color", PYTHONUTF8=1, COLUMNS="", LINES="", NO_COLOR="")
    command = [*PERFD, "top", daemon.address, "--interval", "0.1"]
    written = bytearray()

    def frames():
        while select.select([ours], [], [], 0)[0]:
            written.extend(os.read(ours, 1 << 16))
        return written.decode(errors="replace").split("perfd top")[1:-1]

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env) as process:
        try:
            frame = wait_for(frames)[0]
        finally:
            os.write(ours, b"q")
            wait_for(lambda: (frames(), process.poll())[1] is not None)
    assert (process.returncode, termios.tcgetattr(theirs)) == (0, before)
    assert "\x1b[31mfailed" in frame
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", frame).splitlines()
    assert len(lines) <= 24
    assert max(map(cell_len, lines)) <= 80
    title = next(n for n, line in enumerate(lines) if line.startswith("Ranks"))
    assert re.match(r"Ranks  the worst \d+ of 512", lines[title])
    assert lines[title + 2].split()[:3] == ["300", "node37", "failed"]


def test_a_small_terminal_names_every_run_and_keeps_room_for_trouble(cluster):
    console = Console(width=80, record=True)
    console.print(screen(seen := as_json(*cluster), console, None, 24))
    text = console.export_text()
    assert len(text.splitlines()) <= 24
    assert all(f"\n{run['run']}  " in text for run in seen["runs"])
    assert "lost" in text.partition("\nGPUs")[2]


def test_a_cancelled_run_keeps_its_overall_rates(serve):
    post_cancelled_run((daemon := serve()).address)
    text = top(daemon.url)
    assert "job  cancelled  step 11" in text
    assert "40.0%" in text
