"""A trainer whose process is short of something: a free pipe, a thread or a recent Python."""

import os
import subprocess

import pytest

from tests.support.processes import PERFD, environment, python_command, require, run, run_python
from tests.support.stubs import Stub


@pytest.mark.parametrize("set_up", ["", "logging.basicConfig()"])
def test_a_process_whose_stderr_is_a_full_pipe_trains_and_exits(set_up):
    code = f"""
        import logging, time, perfd
        {set_up}
        perfd.client.report(1, "a bad count")
        time.sleep(0.3)  # for the sender to find that no daemon answers
        perfd.client.report(2, 10)
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(2**22))  # as much as fits
    os.set_blocking(writer, True)
    with open(reader), open(writer), Stub("down") as stub:
        variables = environment(PERFD_URL=stub.url)
        result = subprocess.run(python_command(code), env=variables, stderr=writer, timeout=30)
    assert result.returncode == 0


@pytest.mark.parametrize(("failures", "first_call"), [(1, "pass"), (1, "init()"), (3, "pass")])
def test_a_thread_that_fails_to_start_is_tried_again(daemon, request, failures, first_call):
    code = f"""
        import threading
        from perfd.client import *
        start, failures = threading.Thread.start, iter(range({failures}))
        def unreliable(thread):
            if next(failures, None) is not None:
                raise RuntimeError("can't start new thread")
            start(thread)
        threading.Thread.start = unreliable
        {first_call}
        for step in range(5):
            report(step, 10)
        print(threading.active_count())
    """
    name = request.node.name
    result = run_python(code, {**daemon.env, "PERFD_RUN": name, "PERFD_PEAK_TFLOPS": 1})
    assert (result.stdout, result.stderr.count("the thread that sends reports cannot start")) == (
        "2\n",
        1,
    )
    assert daemon.runs()[name]["trained_tokens"] == 50


def test_an_old_python_under_perfd_run_finds_no_perfd(daemon, tmp_path):
    require("python3.8")
    if not os.environ.get("CI") and run(["python3.8", "-V"]).returncode:
        pytest.skip("python3.8 is only a shim")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer: pass")
    code = f"import os; os.chdir({str(tmp_path)!r}); import transformers.trainer\n"
    code += "try: import perfd\nexcept ImportError: print('no perfd')"
    result = run([*PERFD, "run", "--", "python3.8", "-c", code], {**daemon.env, "PYTHONPATH": ""})
    assert (result.returncode, result.stdout) == (0, "no perfd\n")
    assert "needs Python 3.10 or later" in result.stderr
