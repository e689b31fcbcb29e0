"""Identity under real launchers, with no option set."""

import sys
import textwrap

import pytest

from tests.support.processes import free_port, require, run, torchrun

REPORT = """
    import perfd
    for step in range(3):
        perfd.client.report(step, 10)
"""
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"),
    *("--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo"),  # no ssh, no network
]


@pytest.fixture
def launch(serve, tmp_path):
    daemon = serve()

    def launch(launcher, code, *arguments):
        (script := tmp_path / "train.py").write_text(textwrap.dedent(code))
        result = run([*launcher, script, *map(str, arguments)], daemon.env)
        assert result.returncode == 0, result.stderr
        return list(daemon.runs().values())

    return launch


def assert_whole(view, tokens=60):
    assert view["run"].startswith("train-")
    assert [rank["rank"] for rank in view["ranks"]] == [0, 1]
    assert (view["world_devices"], view["trained_tokens"]) == (2, tokens)
    assert {finding["kind"] for finding in view["findings"]} <= {"unknown_peak"}


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_two_jobs_one_after_the_other_are_two_runs_of_two_ranks(launch, name):
    if name == "mpirun":
        require("mpirun")
    launcher = torchrun() if name == "torchrun" else [*MPIRUN, sys.executable]
    launch(launcher, REPORT)
    first, second = launch(launcher, REPORT)
    assert_whole(first)
    assert_whole(second)


def test_torchruns_restart_stays_one_run(launch):
    code = """
        import os, time, perfd
        restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        perfd.client.report(1, 15)
        while not restarted and perfd.client.stats().get("coverage_ratio") != 1:
            time.sleep(0.01)
        if not restarted:
            time.sleep(60 * int(os.environ["RANK"]))
            raise RuntimeError("the first attempt fails")
        perfd.client.finish()
    """
    (view,) = launch(torchrun("--max-restarts", 1), code)
    assert_whole(view)
    assert (view["state"], view["trained_estimated"]) == ("finished", True)


def test_spawned_ranks_are_found_through_their_process_group(launch):
    code = """
        import os, sys, torch, perfd
        def work(rank):
            perfd.client.init()
            torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
            for step in range(3):
                perfd.client.report(step, 10)
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    (view,) = launch([sys.executable], code, free_port())
    assert_whole(view)


def test_reporting_from_rank_zero_alone_is_asked_about(launch):
    code = """
        import os, time, perfd
        for step in range(5):
            time.sleep(0.02)
            if os.environ["RANK"] == "0":
                perfd.client.report(step, 10, 1e9)
    """
    (view,) = launch(torchrun(), code)
    assert "ambiguous_scope" in {finding["kind"] for finding in view["findings"]}
    assert (view["overall"]["tokens_per_second"], view["trained_tokens"]) == (None, None)
