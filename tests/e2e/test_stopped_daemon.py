"""A real daemon that is stopped for longer than its --stall-after, under four real ranks."""

import signal
import subprocess
import time

from tests.support.processes import environment, python_command, wait_for

TRAINER = """
    import itertools, time, perfd
    perfd.client.init("job", peak_tflops=500, scope="rank")
    for step in itertools.count(1):
        time.sleep(0.05)
        perfd.client.report(step, 1000, 1e12)
"""


def test_nobody_is_accused_and_a_later_kill_is_logged(serve, tmp_path):
    daemon, log = serve("--stall-after", 3), tmp_path / "ranks.log"

    def start(rank):
        env = environment(daemon.env, RANK=rank, WORLD_SIZE=4, PERFD_STRICT=0)
        with log.open("a") as file:
            return subprocess.Popen(python_command(TRAINER), env=env, stderr=file)

    def slowest_step():
        steps = [rank["step"] or 0 for rank in daemon.runs().get("job", {}).get("ranks", ())]
        return min(steps) if len(steps) == 4 else 0

    ranks = [start(rank) for rank in range(4)]
    try:
        step = wait_for(slowest_step)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(3.3)
        daemon.process.send_signal(signal.SIGCONT)
        wait_for(lambda: slowest_step() > step + 70)
        assert "Rank " not in log.read_text()
        ranks[2].kill()
        wait_for(lambda: "Rank " in log.read_text())
        (line,) = [line for line in log.read_text().splitlines() if "Rank " in line]
        assert "Rank 2 " in line
        assert "died first" in line
    finally:
        for process in ranks:
            process.kill()
            process.wait()
