"""The time that each run of one `perfd run` command is charged for."""

import json
import time

from pytest import approx

from perfd.cli._launch import Launch
from perfd.server.replies import as_plain


class Saved:
    def __init__(self):
        self.records = {}

    def save(self, record):
        self.records[record["id"]] = record


def look(sim, launch):
    views = {view.run: as_plain(view) for view in sim.ledger.views(sim.now, "t")}
    launch.add(views, sim.ledger.unix_time(sim.now), sim.limits.expire_after)
    launch.save()


def seconds(saved):
    runs = (record["summary"] for record in saved.records.values())
    return {run["run"]: 3600 * run["device_hours"] for run in runs}


def test_a_trial_that_the_shell_has_execd_does_not_pay_for_the_earlier_ones(sim):
    launch = Launch(["sh"], saved := Saved())
    sim.train(first := sim.job(1, run="first", tag="t"), 100)
    first[0].end()
    look(sim, launch)
    sim.wait(3)
    last = sim.rank(run="last", tag="t")
    sim.train([last], 20)
    sent = json.loads(last.wire("finished"))
    sent["spent"]["startup"] += 103  # its process is the shell's
    sim.deliver(json.dumps(sent).encode())
    look(sim, launch)
    assert seconds(saved) == approx({"first": 100, "last": 23})


def test_a_trial_that_was_killed_stops_gathering_time(sim):
    launch = Launch(["sh"], saved := Saved())
    sim.train(killed := sim.job(1, run="killed", tag="t"), 10)
    look(sim, launch)
    killed[0].kill()
    sim.train(sim.job(1, run="next", tag="t"), 100)
    look(sim, launch)
    assert seconds(saved)["killed"] == approx(10)


def test_a_launch_that_never_trains_does_not_show_the_one_before(sim):
    sim.train(earlier := sim.job(1, tag="earlier"), 40)
    earlier[0].end()
    idle = {"run": "job", "client_id": "idle", "age_seconds": 0, "provisional": True, "tag": "t"}
    for sequence, status in enumerate(("running", "exited")):
        sim.deliver(json.dumps(idle | {"sequence": sequence, "status": status}).encode())
    assert sim.ledger.views(sim.now, "t") == []


def test_a_run_without_tokens_keeps_its_record_while_it_restarts(sim):
    launch = Launch(["torchrun"], saved := Saved())
    sim.train(ranks := sim.job(1, tag="t"), 20, tokens=0, samples=8)
    look(sim, launch)
    ranks[0].kill()
    sim.wait(5)
    sim.job(1, tag="t", launch="second")
    look(sim, launch)
    launch.end(1, time.monotonic())
    (record,) = saved.records.values()
    assert (record["summary"]["step"], record["summary"]["mfu_ratio"]) == (20, approx(0.4))
