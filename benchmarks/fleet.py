"""The rules and the dashboards on a real Prometheus that holds 2,048 simulated sidecars.

One node has a hot GPU and a hung rank. The others are copies of a healthy node, which times its
phases and has about 560 series. The copies share their samples on disk, and nothing is scraped.
The rules' time is the slowest of three evaluations. A query's time is the faster of two tries, over
three hours at Grafana's step. Fleet and Run have 91 queries.

docs/performance.md has the machine and the main figures. Without the rules, the slowest query is
that for Run's problems. Next are where its peak went (14 s) and the recoverable GPU-hours (13 s).
"""

import itertools
import re
import subprocess
import tempfile
import time
import timeit
from collections import defaultdict
from functools import partial
from operator import itemgetter
from pathlib import Path

from benchmarks.blocks import index_of, read_series
from benchmarks.targets import main, note, target
from tests.support.dashboards import SCRAPE_SECONDS, Page
from tests.support.history import History
from tests.support.processes import PERFD, wait_for
from tests.support.prometheus import RULES, Prometheus
from tests.support.rule_cases import selector

NODES, HOURS = 2048, 3  # the dashboards' default range
RUN, MFU = "simulated-pretrain", 0.42  # as the simulator's script has it at the end of an hour
SECONDS_TO_BUILD = 90
seconds_of = itemgetter("evaluationTime")


def is_kept(labels):
    """The first of the two nodes has the script's hot GPU and hung rank."""
    is_on_them = re.fullmatch("(simulated-node-[12])?", labels.get("instance", ""))
    return is_on_them and labels.get("run", RUN) == RUN and int(labels.get("rank", 0)) < 16


def write_two_nodes(folder):
    """Writes their scrapes, and what the rules have made of them. Returns the time of the last."""
    whole, two = History(folder / "whole.om"), folder / "two.om"
    subprocess.run([*PERFD, "simulate", f"--hours={HOURS}", f"--history={whole.path}"], check=True)
    series = whole.series()
    with Prometheus(folder / "rules") as prometheus:
        series += prometheus.load(series, SCRAPE_SECONDS)
    last = max(max(points) for _, points in series)
    end, lines = int(time.time()) + SECONDS_TO_BUILD, []
    for labels, points in (each for each in series if is_kept(each[0])):
        name = labels.pop("__name__")
        for at, value in points.items():
            value = 8 * NODES if name == "perfd_run_world_devices" else value
            lines.append((at, f"{selector(name, labels)} {value} {at - last + end}\n"))
    two.write_text("".join(line for _, line in sorted(lines)) + "# EOF\n")
    backfill = ["promtool", "tsdb", "create-blocks-from", "--quiet", "openmetrics"]
    subprocess.run([*backfill, two, folder / "tsdb"], check=True)
    return end


def copies(series):
    for labels, chunks in series:
        if labels.get("instance") != "simulated-node-2" and int(labels.get("rank", 0)) < 8:
            yield labels, chunks
            continue
        for node in range(2, NODES + 1):
            copy = dict(labels)
            copy |= {key: f"simulated-node-{node}" for key in ("instance", "host") if key in copy}
            if copy.get("uuid"):
                copy["uuid"] += f"-{node}"
            if copy.get("rank"):
                copy["rank"] = str(int(copy["rank"]) + 8 * (node - 2))
            yield copy, chunks


def build(folder):
    end = write_two_nodes(folder)
    for index in folder.glob("tsdb/*/index"):
        index.write_bytes(index_of(copies(read_series(index.read_bytes()))))
    time.sleep(max(end - time.time(), 0))  # the rules record nothing before a block's end
    return end


def time_the_rules(folder):
    with Prometheus(folder, rules=RULES) as prometheus:
        evaluations = defaultdict(dict)  # by group, and by their time

        def has_three_of_each():
            groups = prometheus.api("rules")["groups"]
            for group in (each for each in groups if each["evaluationTime"]):
                evaluations[group["name"]].setdefault(group["lastEvaluation"], group)
            time.sleep(1)
            return all(len(evaluations[group["name"]]) >= 3 for group in groups)

        wait_for(has_three_of_each, 600)
        slowest = [max(each.values(), key=seconds_of) for each in evaluations.values()]
        rules = [rule for group in slowest for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert prometheus.query("run:perfd_coverage:ratio") == [1]
        (mfu,) = prometheus.query("run:perfd_mfu:ratio")
        target(f"Error of the run's MFU of {MFU}, %", 100 * abs(mfu / MFU - 1), below=1)
        for group in slowest:  # Prometheus evaluates the groups side by side
            target(
                f"Slowest of three evaluations of {group['name']}, s", seconds_of(group), below=15
            )
        note("Both together, s", sum(map(seconds_of, slowest)))
        for rule in sorted(rules, key=seconds_of, reverse=True)[:3]:
            note(f"  {rule['name']}", seconds_of(rule))


def grafanas_step(seconds):
    """As roundInterval in @grafana/data, for the steps that come up here."""
    return next(step for below, step in ((45, 30), (90, 60), (210, 120)) if seconds < below)


def time_the_queries(prometheus, board, of, end):
    page, seconds = Page(prometheus, board, end, HOURS * 3600, of, run=RUN, price="2"), []
    for panel in page.panels:
        page.step_by(grafanas_step(HOURS * 3600 / panel.get("maxDataPoints", 200)))
        for query in panel["targets"]:
            ask = partial(page.answers, {"targets": [query]})
            took = min(timeit.repeat(ask, number=1, repeat=2))
            seconds.append((took, f"  {panel['title']}, {query['refId']}"))
    seconds.sort(reverse=True)
    name = f"Slowest of {board.title()}'s {len(seconds)} queries"
    if of == "rules":
        target(f"{name}, with the rules, s", seconds[0][0], below=2)
    else:
        note(f"{name}, without the rules, s", seconds[0][0])
    for took, name in seconds[:3]:
        note(name, took)


def fleet():
    """16,384 GPUs in one run: three hours of 2,048 sidecars' scrapes, 15 s apart"""
    with tempfile.TemporaryDirectory() as name:
        end = build(Path(name))
        time_the_rules(Path(name))
        with Prometheus(Path(name)) as prometheus:
            for of, board in itertools.product(("rules", "plain"), ("fleet", "run")):
                time_the_queries(prometheus, board, of, end)


if __name__ == "__main__":
    main(fleet)
