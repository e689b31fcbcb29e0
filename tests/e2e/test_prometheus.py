"""Real daemons, scraped by a real Prometheus or by two shards, and perfd's rules over them."""

import contextlib
import hashlib
import json
import time
from itertools import count

import pytest
import yaml
from pytest import approx

from perfd.server.openapi import EXAMPLE
from tests.support.dashboards import SETS, Page
from tests.support.processes import ROOT, wait_for
from tests.support.prometheus import RULES, Prometheus, VictoriaMetrics, VmAlert

RUN = 'it\'s "a" `\\run\\\\" (1) <b>模型</b> $x'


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


@pytest.fixture
def daemons(serve):
    fast, slow = (serve("--stall-after", 600) for _ in range(2))
    for rank in range(3):
        hear(fast, rank, 1000, 4e14)
    hear(slow, 3, 250, 2e14)
    return fast, slow


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(RULES.read_text().replace("interval: 30s", "interval: 1s"))
    return path


def test_two_daemons_at_different_peaks_and_then_one(daemons, rules, tmp_path):
    fast, slow = daemons
    with Prometheus(tmp_path, fast.address, slow.address, rules=rules) as prometheus:

        def expect(mfu, coverage):
            names = (
                "run:perfd_mfu:ratio",
                "run:perfd_coverage:ratio",
                "run:perfd_tokens:per_second",
            )
            values = [approx([mfu]), [coverage], approx([4000])]
            wait_for(lambda: [prometheus.query(name) for name in names] == values)
            wait_for(lambda: prometheus.query("run:perfd_live:devices"))
            for of in SETS:
                page = Page(prometheus, "run", time.time(), 3600, of).choose("run", RUN)
                titles = ("Tokens/s now", "GPUs reporting", "Real or simulated")
                assert [page.number(title) for title in titles] == approx([4000, coverage, 0])

        expect(mfu=(3 * 400 + 200) / (3 * 1000 + 250), coverage=1)
        fast.kill()
        expect(mfu=200 / 250, coverage=0.25)
        assert not [name for name in prometheus.api("labels") if name.startswith("exported_")]


def shard_of(address, shards):
    """As Prometheus's action `hashmod`."""
    return int.from_bytes(hashlib.md5(address.encode()).digest()[8:], "big") % shards


def test_two_shards_write_to_victoriametrics_and_a_run_spans_them(daemons, rules, tmp_path):
    recipe = yaml.safe_load((ROOT / "deploy/prometheus/shard.yaml").read_text())
    hashing, keeping = recipe["scrape_configs"][0]["relabel_configs"]
    # The ports are random. Use the fewest shards that part the two daemons, and start those two.
    addresses = [daemon.address for daemon in daemons]
    hashing["modulus"] = next(n for n in count(2) if len({shard_of(a, n) for a in addresses}) == 2)
    recipe["global"]["scrape_interval"] = "1s"

    with contextlib.ExitStack() as stack:
        store, shards = stack.enter_context(VictoriaMetrics(tmp_path)), []
        recipe["remote_write"][0]["url"] = f"{store.url}/api/v1/write"
        for address in addresses:
            keeping["regex"] = str(shard_of(address, hashing["modulus"]))
            folder = tmp_path / keeping["regex"]
            (folder / "targets").mkdir(parents=True)
            (folder / "targets/all.yaml").write_text(json.dumps([{"targets": addresses}]))
            shards.append(stack.enter_context(Prometheus(folder, settings=recipe)))
        stack.enter_context(VmAlert(rules, store))

        names = ("run:perfd_mfu:ratio", "run:perfd_coverage:ratio")
        whole = [approx([(3 * 400 + 200) / (3 * 1000 + 250)]), [1]]
        wait_for(lambda: [store.query(name) for name in names] == whole, 120, every=0.5)
        assert [shard.query("perfd_run_mfu_ratio") for shard in shards] == [[0.4], [0.8]]
