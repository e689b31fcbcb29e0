"""Real trainers under threads, fork and every kind of exit."""

import textwrap

import pytest

from tests.support.processes import run_python


@pytest.fixture
def train(daemon, request):
    """Runs a trainer under the test's name, and returns the daemon's view of that run."""

    def run(code, returncode=0, **env):
        env = {**daemon.env, "PERFD_RUN": request.node.name, "PERFD_PEAK_TFLOPS": 1, **env}
        code = "import os, sys, perfd\nfrom perfd.client import *\n" + textwrap.dedent(code)
        run.stderr = run_python(code, env, returncode).stderr
        return daemon.runs().get(request.node.name)

    return run


@pytest.mark.parametrize(
    ("ending", "returncode", "state"),
    [
        ("pass", 0, "exited"),
        ("sys.exit(3)", 3, "exited"),
        ("finish()", 0, "finished"),
        ("finish(); finish(); 1 / 0", 1, "finished"),
        ("1 / 0", 1, "failed"),
        ("sys.excepthook = lambda *_: None; 1 / 0", 1, "failed"),
        ("raise KeyboardInterrupt", -2, "failed"),
        ("import contextlib\nwith contextlib.suppress(Exception): 1 / 0", 0, "exited"),
        ("with pause('eval'): 1 / 0", 1, "failed"),
    ],
)
def test_the_last_snapshot_says_how_the_process_ended(train, ending, returncode, state):
    view = train(f"report(1, 5); report(2, 5)\n{ending}", returncode, PERFD_INTERVAL=3600)
    assert (view["state"], view["trained_tokens"]) == (state, 10)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(("ending", "state"), [("pass", "exited"), ("1 / 0", "failed")])
def test_a_trainer_under_multiprocessing_says_so_too(train, method, ending, state):
    view = train(f"""
        import multiprocessing
        work = "import perfd; perfd.client.report(1, 5); perfd.client.report(2, 5); {ending}"
        process = multiprocessing.get_context({method!r}).Process(target=exec, args=(work, {{}}))
        process.start(); process.join()
    """)
    assert (view["state"], view["trained_tokens"]) == (state, 10)


def test_a_report_after_finish_is_ignored_with_one_warning(train):
    view = train("report(1, 5); finish(); report(2, 5); report(3, 5)", PERFD_STRICT=0)
    assert (view["state"], view["trained_tokens"]) == ("finished", 5)
    assert train.stderr.count("Call init() to start another") == 1


def test_a_pause_shows_while_it_is_open_and_ends_with_its_outermost_block(train):
    view = train("""
        import time
        def wait_until(state):
            while stats().get("state") != state:
                time.sleep(0.01)
        report(1, 5); time.sleep(0.02); report(2, 5)
        with pause("checkpoint"):
            with pause("upload"):
                pass
            wait_until("paused")
        with pause("data"):
            wait_until("running")
    """)
    assert view["state"] == "exited"


def test_threads_lose_no_count(train):
    view = train("""
        import threading
        sys.setswitchinterval(1e-5)
        together = threading.Barrier(8)
        def work():
            together.wait()
            for step in range(3000):
                report(step, 3, 7)
        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        finish()
    """)
    assert (view["trained_tokens"], view["trained_flops"]) == (8 * 3000 * 3, 8 * 3000 * 7)
    assert not view["trained_estimated"]


def test_a_signal_handler_may_call_the_client_in_the_middle_of_a_report(train):
    view = train(
        """
        import itertools, signal
        def save_and_stop(*_):
            with pause("checkpoint"):
                report(10**9, 0)
            finish()
            sys.exit(5)
        signal.signal(signal.SIGALRM, save_and_stop)
        report(0, 1)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        for step in itertools.count(1):
            report(step, 1)
        """,
        returncode=5,
    )
    assert (view["state"], view["step"]) == ("finished", 10**9)


def test_children_forked_in_mid_flight_send_nothing_of_their_parents(train):
    view = train(
        """
        import threading
        def work():
            for step in range(20_000):
                report(step, 1)
        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(30):
            if (pid := os.fork()) == 0:
                with pause("eval"):
                    assert stats() == {}
                finish()
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        thread.join()
        """,
        PERFD_INTERVAL=0.01,
    )
    assert (view["state"], view["trained_tokens"], view["findings"]) == ("exited", 20_000, [])
    assert not view["trained_estimated"]


def test_a_forked_child_that_reports_starts_from_zero(train):
    view = train(
        """
        report(1, 1000)
        if os.fork() == 0:
            os.environ["RANK"] = "1"
            report(1, 5)
            sys.exit(0)
        os.wait()
    """,
        RANK=0,
        WORLD_SIZE=2,
    )
    assert (view["trained_tokens"], view["trained_estimated"]) == (1005, False)


def test_dataloader_workers_count_nothing_twice(train):
    view = train(
        """
        import torch
        loader = torch.utils.data.DataLoader(torch.ones(20, 8), batch_size=2, num_workers=2)
        for epoch in range(3):
            for index, batch in enumerate(loader):
                report(10 * epoch + index, batch.sum())
        finish()
        """,
        PERFD_INTERVAL=0.01,
    )
    assert (view["state"], view["trained_tokens"], view["device"]) == ("finished", 480, "cpu")
    assert not view["trained_estimated"]


def test_several_runs_in_one_process_stay_apart(serve):
    daemon = serve()
    code = """
        import perfd
        actor, critic = perfd.client.Client(), perfd.client.Client()
        actor.report(1, 1)
        critic.report(1, 20)
        critic.finish()
        perfd.client.init("third")
        perfd.client.report(1, 300)
        perfd.client.init("fourth")
        perfd.client.report(1, 4000)
    """
    run_python(code, daemon.env)
    runs = {view["trained_tokens"]: (name, view["state"]) for name, view in daemon.runs().items()}
    first = runs[1][0]
    assert runs == {
        1: (first, "exited"),
        20: (f"{first}-2", "finished"),
        300: ("third", "exited"),
        4000: ("fourth", "exited"),
    }


def test_progress_before_init_belongs_to_the_run_that_init_names(serve):
    daemon = serve()
    code = """
        import time, perfd
        perfd.client.progress("tokenize", 5, 10)
        while not perfd.client.stats():
            time.sleep(0.01)
        perfd.client.init("named")
        perfd.client.report(1, 7)
    """
    run_python(code, daemon.env)
    ((name, view),) = daemon.runs().items()
    assert (name, view["state"], view["trained_tokens"], view["restarts"]) == (
        "named",
        "exited",
        7,
        0,
    )


@pytest.mark.parametrize(("reporting_rank", "speaker"), [(0, 0), (-1, 2)])
def test_under_scope_job_the_other_ranks_only_say_so_once(train, reporting_rank, speaker):
    for rank in range(3):
        code = f"init(scope='job', reporting_rank={reporting_rank}); report(1, 9); report(2, 9)"
        view = train(code, RANK=rank, WORLD_SIZE=3, LOCAL_WORLD_SIZE=3)
        assert train.stderr.count(f"rank {speaker} reports for all") == (rank != speaker)
    assert (view["trained_tokens"], view["trained_estimated"]) == (18, False)
    assert [rank["rank"] for rank in view["ranks"]] == [speaker]
