"""Real two-rank runs with injected delays and a kill, against the trainers' own clocks.

The ranks sleep in their loader, forward pass, evaluations and saves. Each share of the time must be
within 2 points. `pytest -s` prints the errors.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from tests.support.processes import PERFD, environment, free_port, run, torchrun
from tests.support.stubs import Stub

TRAINER = Path(__file__).with_name("trainers") / "delayed.py"


def records(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("loader", "slow_input"), ("device", "slow_device"), ("lengths", "imbalance")],
)
def test_each_fault_is_named_and_the_shares_are_those_injected(tmp_path, fault, kind):
    flags = ["--window", "8", "--summary", tmp_path / "summary.json"]
    with Stub("down") as nobody:
        env = {"PERFD_URL": nobody.url, "PERFD_INTERVAL": 0.2, "PERFD_STRICT": 1}
        result = run([*PERFD, "run", *flags, "--", *torchrun(TRAINER, tmp_path, 60, fault)], env)
    assert result.returncode == 0, result.stderr
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["runs"]
    # The injected padding takes about a fifth of the step, so it may be a bottleneck too.
    (finding,) = [each for each in summary["findings"] if each["cause"] != "padding"]
    assert (finding["kind"], finding["rank"]) == (kind, 1)
    assert f"note       {finding['message']}" in result.stderr

    ranks = records(tmp_path)
    wall = sum(rank["timed"] for rank in ranks)
    injected = {
        use: sum(rank[use] for rank in ranks) / wall
        for use in ("model", "data", "eval", "checkpoint")
    }
    injected |= {"padding": injected["model"] / 2, "recompute": injected["model"] / 4}
    injected |= {"other": 0, "stalled": 0, "unused": 1 - sum(injected.values())}
    shares = summary["peak_share_ratio"]
    worst = max(abs(shares[use] - injected[use]) for use in shares)
    print(f"{fault}: the worst share is off by {worst:.5f}")
    assert shares == approx(injected, abs=0.02)
    assert f"peak use   model {shares['model']:.1%}, padding" in result.stderr
    assert "in all without checkpoints" in result.stderr


def test_a_killed_run_resumes_with_exact_tokens_and_the_goodput_of_our_own_clock(serve, tmp_path):
    daemon = serve()

    def launch():
        """Without torchrun, whose own start-up would come before the first process's."""
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = [sys.executable, TRAINER, tmp_path, "80", "kill"]
        ranks = [
            subprocess.Popen(command, env=environment(daemon.env, job, RANK=n, PERFD_RUN="job"))
            for n in (0, 1)
        ]
        return [rank.wait(90) for rank in ranks]

    began_at = time.time()
    assert launch() == [-9, -9]
    assert launch() == [0, 0]
    view, ranks = daemon.runs()["job"], records(tmp_path)
    wall = sum(rank["ended_at"] - began_at for rank in ranks) / 2
    goodput = sum(rank["kept"] for rank in ranks) / 2 / wall
    print(f"goodput: {view['goodput_ratio']:.4f} from perfd, {goodput:.4f} from the test's clock")
    assert (view["trained_tokens"], view["trained_estimated"]) == (2 * 80 * 100, False)
    assert view["goodput_ratio"] == approx(goodput, abs=0.02)
    assert sum(view["lifetime_seconds"].values()) == approx(wall, rel=0.02)
    assert (view["restarts"], view["redone_steps"]) == (1, 45 - 30)
