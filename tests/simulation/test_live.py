"""`perfd simulate` as a process."""

import pytest
from pytest import approx

from tests.support.processes import PERFD, Simulator, request, run, wait_for
from tests.support.series import Series

ANY_PORTS = ("--listen", "127.0.0.1:0")


@pytest.fixture
def simulate(tmp_path):
    """Starts it, and returns each daemon's address. It must end well on SIGTERM."""
    started = []

    def start(*flags, **env):
        started.append(Simulator(tmp_path / "log", *flags, env=env))
        start.log = started[0].log
        return started[0].nodes

    yield start
    for simulator in started:
        simulator.stop()


def scrape(address):
    return Series(request(address, "/metrics")[1])


def test_each_node_has_a_real_daemon_with_its_ranks_and_gpus(simulate):
    nodes = simulate(*ANY_PORTS, "--skip", "20", PERFD_TOKEN="secret")
    assert list(nodes) == [f"node-{n}" for n in range(1, 5)]
    wait_for(lambda: scrape(nodes["node-1"])("local_devices") == 8)
    series = scrape(nodes["node-1"])
    assert series("run_mfu_ratio", run="simulated-pretrain") == approx(0.42 * 2 / 3, rel=0.011)
    assert (series("run_world_devices"), series("run_simulated")) == (24, 1)
    assert series("gpu_throttled", gpu="3", reason="sw_thermal") == 1
    assert scrape(nodes["node-4"])("gpu_up", gpu="7") == 0


def test_a_lost_node_takes_its_daemon_with_it(simulate):
    nodes = simulate(*ANY_PORTS, "--skip", "34", "--central")
    wait_for(lambda: "minute 34: simulated-node-3 is lost" in simulate.log())
    wait_for(lambda: scrape(nodes["central"])("local_devices", run="simulated-pretrain") == 16)
    with pytest.raises(ConnectionError):
        scrape(nodes["node-3"])
    assert scrape(nodes["node-1"]).names("run_") == set()


def test_a_lost_node_comes_back_on_its_port(simulate):
    nodes = simulate(*ANY_PORTS, "--skip", "42.99")

    def answers():
        try:
            return scrape(nodes["node-3"])("nvml_up")
        except ConnectionError:
            return False

    assert wait_for(answers) == 1


def test_the_trial_is_cancelled_over_http(simulate):
    nodes = simulate(*ANY_PORTS, "--skip", "7.95", PERFD_TOKEN="secret")
    wait_for(
        lambda: any(s.value for s in scrape(nodes["node-4"]).find("run_state", state="cancelled"))
    )


def test_a_stuck_driver_holds_up_nothing(simulate):
    nodes = simulate(*ANY_PORTS, "--skip", "55")
    assert scrape(nodes["node-4"])("nvml_up") == 0


def test_it_can_feed_a_running_daemon_and_outlives_it(simulate, serve):
    daemon = serve()
    assert simulate("--url", daemon.url, "--skip", "10") == {}
    wait_for(lambda: daemon.runs().get("simulated-pretrain", {}).get("coverage_ratio") == 1)
    assert {run["simulated"] for run in daemon.runs().values()} == {True}
    daemon.kill()
    wait_for(lambda: "do not reach the daemon" in simulate.log())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--nodes 2", "from 3 to 64"),
        ("--history h --hours nan", "--hours"),
        ("--hours 2", "--hours needs --history"),
        ("--history h --skip 5", "--history cannot be used with --skip"),
        ("--history nowhere/h", "No such file"),
        ("--history -", "needs a file name"),
        ("--history .", "Is a directory"),
        ("--url ftp://x", "--url must look like"),
        ("--url {url} --window 5", "--url cannot be used with --window"),
        ("--url {url}", "would refuse the simulation"),
        ("--listen {address}", "Address already in use"),
        ("--listen 65535", "room for 4 ports"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, serve, tmp_path):
    if "{" in arguments:
        daemon = serve("--token", "secret")
        arguments = arguments.format(url=daemon.url, address=daemon.address)
    result = run([*PERFD, "simulate", *arguments.split()], cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (2, True), line
