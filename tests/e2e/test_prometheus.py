"""A real Prometheus with perfd's rules, scraping real daemons."""

import time

from pytest import approx

from perfd.server.openapi import EXAMPLE
from tests.support.dashboards import Page
from tests.support.processes import wait_for
from tests.support.prometheus import Prometheus
from tests.support.rule_cases import RULES

RUN = 'it\'s "a" \\run (1) <b>模型</b> $x'


def hear(daemon, rank, peak_tflops, flops_per_second):
    """Ten steps of a second, at 1000 tokens each."""
    timed = {"tokens": 10_000, "flops": 10 * flops_per_second, "seconds": 10, "steps": 10}
    common = {**EXAMPLE, "run": RUN, "client_id": str(rank), "rank": rank, "world_size": 4}
    start = dict.fromkeys(timed, 0)
    status, reply = daemon.post(
        {
            **common,
            "age_seconds": 11,
            "peak_tflops": peak_tflops,
            "total": {key: timed[key] for key in ("tokens", "flops")},
            "timed": timed,
            "last_step": {"start": start, "end": timed},
        }
    )
    assert status == 200, reply


def test_two_daemons_at_different_peaks_and_then_one(serve, tmp_path):
    fast, slow = (serve("--stall-after", 600) for _ in range(2))
    for rank in range(3):
        hear(fast, rank, 1000, 4e14)
    hear(slow, 3, 250, 2e14)
    rules = tmp_path / "rules.yaml"
    rules.write_text(RULES.read_text().replace("interval: 30s", "interval: 1s"))

    with Prometheus(tmp_path, fast.address, slow.address, rules=rules) as prometheus:

        def expect(mfu, coverage):
            names = (
                "run:perfd_mfu:ratio",
                "run:perfd_coverage:ratio",
                "run:perfd_tokens:per_second",
            )
            values = [approx([mfu]), [coverage], approx([4000])]
            wait_for(lambda: [prometheus.query(name) for name in names] == values)
            page = Page(prometheus, "run", time.time(), 3600, run=RUN)
            assert page.options("run") == [RUN]
            assert [page.number(t) for t in ("MFU now", "Coverage", "Data")] == approx(
                [mfu, coverage, 0]
            )

        expect(mfu=(3 * 400 + 200) / (3 * 1000 + 250), coverage=1)
        fast.kill()
        expect(mfu=200 / 250, coverage=0.25)
        assert not [name for name in prometheus.api("labels") if name.startswith("exported_")]
