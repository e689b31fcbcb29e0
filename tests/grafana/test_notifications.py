"""One fault sends one notification, through a real Prometheus and a real Alertmanager.

The daemons run on an injected clock. Their scrapes are then played back, 20 times as fast.

A slow rank without a hot GPU, and a plain failure, have no scenario here.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from perfd.devices.readings import Xid
from tests.support.replay import Replay
from tests.support.rule_cases import Fleet, uuid_of

PASSES = {"forward": 0.28, "backward": 0.56}
SCENARIOS = {}


def scenario(*summaries):
    """Registers a fault, with the summaries that its one notification must have."""
    return lambda play: SCENARIOS.setdefault(play.__name__, (play, summaries))


def start(fleet, layout="aabb", **options):
    ranks = fleet.start_on_gpus(layout, labels={"team": "vision"}, **options)
    fleet.wait(3, ranks)
    return ranks


def lose_node(fleet, ranks, name):
    fleet.nodes[name].is_up = False
    for rank in list(fleet.nodes[name].ranks):
        rank.kill()
        ranks.remove(rank)


def fail(ranks):
    for rank in ranks:
        rank.end("failed")


NODE_B_IS_DOWN = "perfd on node-b does not answer"


@scenario("Run job hangs: node node-b stopped answering", NODE_B_IS_DOWN)
def a_dead_node(fleet):
    """Its peers wait until their timeout, and the job restarts while it is still down."""
    lose_node(fleet, ranks := start(fleet), "node-b")
    fleet.wait(10)
    fail(ranks)
    fleet.wait(4)
    fleet.wait(8, start(fleet, "aacc"))


@scenario("Run job has failed: node node-b stopped answering", NODE_B_IS_DOWN)
def a_dead_node_whose_peers_fail_at_once_and_that_reboots(fleet):
    lose_node(fleet, ranks := start(fleet), "node-b")
    fail(ranks)
    fleet.wait(7)
    fleet.nodes["node-b"].restart_daemon()
    fleet.nodes["node-b"].is_up = True
    fleet.wait(12)


@scenario(
    "Run job no longer reports: node node-b stopped answering",
    "Run other no longer reports: node node-b stopped answering",
    NODE_B_IS_DOWN,
)
def a_dead_node_that_had_two_whole_runs(fleet):
    ranks = fleet.start_on_gpus("bb", run="other", labels={"team": "vision"})
    fleet.wait(3, ranks := ranks + fleet.start_on_gpus("bb", labels={"team": "vision"}))
    lose_node(fleet, ranks, "node-b")
    fleet.wait(18)


@scenario("Run job has stopped: node node-b stopped answering", NODE_B_IS_DOWN)
def a_dead_node_under_a_central_daemon(fleet):
    for rank in start(fleet, reporting_to="central")[2:]:
        rank.kill()
    fleet.nodes["node-b"].is_up = False
    fleet.wait(12)


@scenario(NODE_B_IS_DOWN)
def a_dead_daemon_under_a_healthy_run(fleet):
    ranks = start(fleet)
    fleet.nodes["node-b"].is_up = False
    fleet.wait(12, ranks)


@scenario("Run job hangs: look at rank 3 (GPU 1 on node-b)")
def a_hang(fleet):
    """It ends in a timeout, and nobody restarts the job."""
    ranks = start(fleet)
    fleet.wait(1 / 6, ranks[:3])
    fleet.wait(10 - 1 / 6)
    fail(ranks)
    fleet.wait(12)


@scenario("GPU 1 on node-b is slowed by heat (run job)")
def a_hot_gpu(fleet):
    """Its rank is slow, its peers wait, and the run's MFU drops. Then it cools down."""
    ranks = fleet.start_on_gpus("aabb", labels={"team": "vision"})
    quick = {name: 0.6 * share for name, share in PASSES.items()}
    fleet.step_in_phases(5, ranks, PASSES, flops=4e14)
    fleet.nodes["node-b"].set_gpu(1, throttled={"sw_thermal": True})
    fleet.step_in_phases(16, ranks, quick, quick, quick, PASSES, flops=2.4e14)
    fleet.nodes["node-b"].set_gpu(1, throttled={"sw_thermal": False})
    fleet.step_in_phases(7, ranks, PASSES, flops=4e14)


@scenario("GPU 1 on node-b has a hardware fault (run job)")
def bad_gpu_memory(fleet):
    """An Xid and an ECC error end the run. The remapping fails later, with another Xid."""
    ranks, node = start(fleet), fleet.nodes["node-b"]
    xid = Xid(gpu=1, uuid=uuid_of("b", 1), code=48, count=1, last_seen=180)
    errors = {"ecc_errors_total/uncorrected": 1, "remap_pending": 1}
    node.set_gpu(1, readings=errors)
    node.status = replace(node.status, xids=(xid,))
    fail(ranks)
    fleet.wait(3)
    node.set_gpu(1, readings={**errors, "remap_failed": 1})
    node.status = replace(node.status, xids=(xid, replace(xid, code=64, last_seen=360)))
    fleet.wait(18)


@scenario()
def a_cancelled_job(fleet):
    for rank in start(fleet, tag="t"):
        rank.kill()
    for node in fleet.nodes.values():
        node.end_command("t", 143, 0)
    fleet.wait(20)


@pytest.fixture(scope="module")
def notifications(tmp_path_factory):
    """Plays all scenarios at once, each to servers of its own. They mostly wait."""
    replays = {}
    for name, (play, _) in SCENARIOS.items():
        play(fleet := Fleet(None))
        replays[name] = Replay(fleet), tmp_path_factory.mktemp(name)
    with ThreadPoolExecutor(len(replays)) as pool:
        return {
            name: pool.submit(replay.play, folder) for name, (replay, folder) in replays.items()
        }


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_fault_sends_one_notification_that_names_the_node(name, notifications):
    sent, expected = notifications[name].result(), SCENARIOS[name][1]
    summaries = [sorted(a["annotations"]["summary"] for a in each["alerts"]) for each in sent]
    assert summaries == ([sorted(expected)] if expected else [])
    for alert in (alert for each in sent for alert in each["alerts"]):
        labels, texts = alert["labels"], alert["annotations"]
        assert labels["instance"] == "node-b"
        assert labels.get("label_team") == ("vision" if "run" in labels else None)
        assert all(texts[link].startswith("http") for link in ("runbook_url", "dashboard_url"))
