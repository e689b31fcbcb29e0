"""Long work and a flood of snapshots share the event loop. The CPU clock is injected."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from perfd.server import _scheduler

WORK_SECONDS, SLICE_SECONDS = 6, 1 / 128


@pytest.fixture
def share(monkeypatch):
    """Do the work beside other requests. Return when it ended, and their longest wait."""
    cpu = SimpleNamespace(now=0.0, thread_time=lambda: cpu.now)
    monkeypatch.setattr(_scheduler, "time", cpu)

    def work():
        for _ in range(round(WORK_SECONDS / SLICE_SECONDS)):
            cpu.now += SLICE_SECONDS
            yield
        return cpu.now

    async def play(seconds_in_a_pass):
        task, served_at = _scheduler.CooperativeScheduler().start(work()), []
        while not task.done():
            served_at.append(cpu.now)
            cpu.now += seconds_in_a_pass
            await asyncio.sleep(0)
        return task.result(), max(b - a for a, b in pairwise(served_at)) - seconds_in_a_pass

    return lambda seconds_in_a_pass: asyncio.run(play(seconds_in_a_pass))


def test_a_scrape_gets_half_of_a_busy_core(share):
    ended_at, _ = share(0.2)
    assert ended_at == pytest.approx(2 * WORK_SECONDS, rel=0.1)


@pytest.mark.parametrize(("seconds_in_a_pass", "most"), [(0.001, 0.2), (10, 1)])
def test_a_turn_holds_up_snapshots_only_briefly(share, seconds_in_a_pass, most):
    _, longest_wait = share(seconds_in_a_pass)
    assert 0 < longest_wait < most
