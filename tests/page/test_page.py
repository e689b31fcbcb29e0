"""The daemon's page, in headless Chromium."""

import json
import time

import pytest
from pytest import approx

from tests.support.browser import look
from tests.support.processes import Simulator, wait_for
from tests.support.snapshots import (
    ODD_NAMES,
    crashed,
    post,
    post_cancelled_run,
    snapshot,
    with_phases,
)

DASH = "\N{EN DASH}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """At minute 20, GPU 3 of node 1 is too hot, and GPU 7 of node 4 is lost."""
    log = tmp_path_factory.mktemp("simulate") / "log"
    simulator = Simulator(log, "--listen", "127.0.0.1:0", "--skip", "20")
    yield simulator.nodes
    simulator.stop()


def test_a_daemons_only_run_is_shown_in_full(page, cluster):
    page.open(cluster["node-1"]).when(".run figure", 2)
    assert page.texts(".run h2") == ["simulated-pretrain"]
    assert page.texts(".title .badge") == ["running", "simulated"]
    figures = page.figures()
    assert float(figures["MFU"].removesuffix("%")) == approx(28, abs=0.5)
    assert float(figures["Tokens/s"].removesuffix("K")) == approx(24 * 8.192 * 2 / 3, rel=0.02)
    assert "scaled from 8 of the run's 24 ranks" in page.texts(".notes")[0]

    shares = [float(text[:-1]) for text in page.column(".causes", 3) if text != DASH]
    assert sum(shares) == approx(100, abs=0.5)
    widths = page.js("return [...document.querySelector('.bar').children].map(e => e.offsetWidth)")
    assert [100 * width / sum(widths) for width in widths] == approx(shares, abs=0.5)
    assert page.texts(".gpus tbody tr:first-child td")[::7] == ["3", "slowed by heat"]


def test_a_finding_is_in_words_and_its_rank_comes_first(page, cluster):
    (finding,) = page.open(cluster["node-1"]).when(".finding")
    assert "Rank 3 on simulated-node-1, GPU 3," in finding
    assert page.column(".ranks")[0] == "3"


def test_a_lost_gpu_is_at_the_top_with_its_time_and_what_to_do(page, cluster):
    notice, *_ = page.open(cluster["node-4"]).when("main > :first-child .notices li")
    assert all(part in notice for part in ("GPU 7: lost", " for ", "Drain the node"))


def test_an_empty_daemon_names_its_url_and_then_follows_a_run_into_the_past(page, serve):
    daemon = serve("--expire-after", "4")
    assert page.open(daemon.address).when("pre")[0] == f"export PERFD_URL={daemon.url}"
    post(daemon.address, snapshot("job", 10, client_id="one", total_steps=131))
    assert list(page.figures().values())[:6] == ["40.0%", "4.1K", "1 s", "2 min", "90.9%", "45.1K"]
    assert page.texts("pre") == page.texts("#simulated") == []

    post(daemon.address, snapshot("job", 10, client_id="one", sequence=11, status="finished"))
    ended_at = time.time()
    name, state, ended, took, *totals = page.when(".past td")
    assert (name, state, totals[:3]) == ("job", "finished", ["40.0%", "11", "45.1K"])
    assert ended[-5:] in {time.strftime("%H:%M", time.localtime(ended_at - s)) for s in (0, 5)}
    assert 11 <= float(took.removesuffix(" s")) < 60
    assert page.texts(".empty h3") == ["No run is reporting now"]
    is_cut = (
        "return [...document.querySelectorAll('.number')].some(e => e.scrollWidth > e.clientWidth)"
    )
    for width in (360, 700, 1000):
        look(page.driver, width, 800)
        assert not page.js(is_cut), width
    page.click(".past a")
    assert (page.figures()["MFU"], page.texts(".title .badge")) == ("40.0%", ["finished"])


def test_every_rank_is_listed_and_the_columns_sort(page, serve):
    daemon = serve()
    for rank in range(16):
        phases = {"seconds": {"forward": 10 - rank / 10, "communication": rank / 10}}
        post(daemon.address, snapshot("job", 10, rank=rank, world=16, phases=phases))
    page.open(daemon.address).when(".ranks tbody tr", 16)
    numbers = [str(rank) for rank in range(16)]
    assert page.column(".ranks") == numbers
    page.click(".ranks th button", "Communication")
    assert (page.column(".ranks"), page.column(".ranks", 7)[0]) == (numbers[::-1], "15%")
    page.click(".ranks th button", "Communication")
    assert page.column(".ranks") == numbers


def test_thirty_runs_are_a_short_list_that_holds_still(page, serve):
    daemon, names = serve(), [f"job-{number}" for number in range(30)]
    for name in names:
        post(daemon.address, snapshot(name, 10, client_id=name))
    page.open(daemon.address).when(".runs tbody tr", 30)
    assert page.js("return document.documentElement.scrollHeight") < 1400
    places = (
        "return [...document.querySelectorAll('.runs td')].map(e => [e.offsetTop, e.offsetLeft])"
    )
    before = page.js(places)
    page.js("getSelection().selectAllChildren(document.querySelectorAll('.runs tbody tr')[7])")
    for name in names[7::7]:
        post(daemon.address, snapshot(name, 1100, client_id=name, pause_seconds=1))
    wait_for(lambda: page.column(".runs", 2).count("paused") == 4)
    assert (page.column(".runs"), page.js(places)) == (names, before)
    assert page.js("return getSelection().toString()").split()[:2] == ["job-7", "paused"]

    page.driver.find_element("id", "search").send_keys("JOB-2")
    assert page.column(".runs") == ["job-2", *names[20:]]
    page.click(".runs a", "job-21")
    assert (page.when(".run h2"), page.js("return location.hash")) == (["job-21"], "#run=job-21")
    page.driver.back()
    page.when(".runs tbody tr", 11)


def test_the_figures_and_the_bar_explain_themselves(page, serve):
    post((daemon := serve()).address, with_phases("job", 10, world=2))
    assert page.open(daemon.address).figures()["MFU of updates"] == "57.1%"  # 0.4 / 0.7
    assert "The peak is 2 \N{MULTIPLICATION SIGN} 989.4 TFLOP/s (bf16" in page.texts(".peak")[0]
    causes = dict(zip(page.column(".causes"), page.column(".causes", 3), strict=True))
    assert causes == {
        "model": "40.0%",
        "generation": "30.0%",
        "optimizer": "20.0%",
        "kernels": "10.0%",
        "startup": DASH,
    }
    assert page.texts(".legend li") == [
        "forward 20.0%",
        "backward 30.0%",
        "optimizer 20.0%",
        "generation 30.0%",
    ]
    assert "cannot tell whether a rank is slow" in page.texts(".notes")[0]
    page.hover(".term", "Goodput")
    assert "share of the wall time" in page.texts(".tip")[0]
    page.tap(".bar div", "model")
    assert page.texts(".tip") == ["model 40.0%. The model's own FLOPs. This share is the MFU."]


def test_the_chart_of_a_killed_run_stops_where_its_work_stopped(page, serve):
    """A peer of the killed rank still sends snapshots. Its last step was 25 s ago."""
    waiting = snapshot("job", 74, age_seconds=100, seconds_since_report=25)
    post(
        (daemon := serve()).address,
        waiting | {"spent": {"startup": 1, "step": 74, "undecided": 25}},
    )
    page.open(daemon.address).when(".line")
    right = page.js(
        "const {x, width} = document.querySelector('.line').getBBox(); return x + width"
    )
    assert 60 < right < 77


def test_trouble_is_at_the_top_with_its_time_and_what_to_do(page, serve):
    daemon = serve()
    for attempt in range(4):
        fields = {"status": "failed"} if attempt < 3 else {}
        post(
            daemon.address, snapshot("looping", 1, age_seconds=0, launch_id=str(attempt), **fields)
        )
    post(daemon.address, snapshot("stuck", 10, age_seconds=311, seconds_since_report=300))
    stage = {"name": "tokenize", "done": 6000, "total": 9000, "seconds": 600}
    starting = {"run": "slow", "client_id": "slow", "age_seconds": 600}
    for sequence, each in enumerate((stage | {"done": 5900, "seconds": 590}, stage)):
        sent = starting | {"sequence": sequence, "interval_seconds": 600, "stages": [each]}
        post(daemon.address, sent)
    post(daemon.address, snapshot("well", 10))
    page.open(daemon.address)
    wait_for(lambda: "tokenize" in page.texts("main")[0])
    looping, stuck, slow = page.texts("main > :first-child .notices li")
    assert looping.startswith("looping keeps restarting for ")
    assert "restarted 3 times. Read the log" in looping
    assert (stuck[:26], "perfd stacks" in stuck) == ("stuck is stalled for 5 min", True)
    assert slow.startswith(
        "slow is in the preparation stage tokenize for 10 minIt has done 6,000 of 9,000 items"
    )
    assert page.column(".runs", 2) == ["restarting", "starting", "stalled", "running"]


def test_a_stopped_daemon_is_a_notice_that_stays_in_view_and_nothing_says_running(page, serve):
    daemon = serve()
    for number in range(60):
        post(daemon.address, snapshot(f"job-{number}", 10))
    page.open(daemon.address).when(".runs tbody tr", 60)
    page.js("scrollTo(0, 10000)")
    daemon.kill()
    assert "does not answer" in page.when("#offline")[0]
    top, scrolled = page.js("return [offline.getBoundingClientRect().top, scrollY]")
    assert (0 <= top < 20, scrolled > 500) == (True, True)
    assert set(page.column(".runs", 2)) == {"unknown"}


def test_names_stay_text_in_the_list_and_in_each_runs_view(page, serve):
    daemon = serve()
    for name in ODD_NAMES:
        for rank in (0, 1):
            sent = with_phases(name, 10, name, rank=rank, world=2, host=name, attention=name)
            post(
                daemon.address,
                sent | {key: crashed("", name)[key] for key in ("status", "failure")},
            )
    page.open(daemon.address).when(".runs a", len(ODD_NAMES))
    assert set(page.texts(".runs a")) == set(ODD_NAMES.values())
    assert (page.has_foreign_elements(), page.driver.title) == (False, "perfd")
    links = page.js("return [...document.querySelectorAll('.runs a')].map(e => [e.text, e.hash])")
    for shown, fragment in links:
        page.js("location.hash = arguments[0]", fragment)
        wait_for(lambda shown=shown: page.texts(".run h2") == [shown])
        assert page.texts(".stack li") == [f"{shown}:7 in {shown}"]
        assert f"{shown} 30.0%" in page.texts(".legend li")
        page.hover(".bar div", shown)
        assert page.texts(".tip")[0].startswith(f"{shown} 30.0%")
        assert not page.has_foreign_elements()


def test_a_group_of_ranks_stays_closed(page, serve):
    post((daemon := serve()).address, crashed("job", "attend"))
    page.open(daemon.address, "#run=job").when(".stack li")
    page.click(".evidence summary")
    age = page.texts(".age")
    wait_for(lambda: page.texts(".age") != age)
    assert page.texts(".stack li") == []


def test_with_a_token_the_page_asks_for_it_before_it_shows_evidence(page, serve):
    daemon = serve("--token", "hunter2")
    daemon.post(crashed("job", "attend"), Authorization="Bearer hunter2")
    page.open(daemon.address).when("#token")
    assert "attend" not in page.texts("main")[0]
    page.js("token.querySelector('input').value = 'hunter2'; token.requestSubmit()")
    assert (page.when(".stack li"), page.texts("#token")) == (["attend:7 in attend"], [])


def test_with_a_read_token_the_page_asks_for_it_before_it_shows_anything(page, serve):
    def enter(token):
        page.js(f"token.querySelector('input').value = '{token}'; token.requestSubmit()")

    daemon = serve("--token", "writer", "--read-token", "reader")
    daemon.post(crashed("job", "attend"), Authorization="Bearer writer")
    assert "needs a token" in page.open(daemon.address).when("#token")[0]
    assert (page.texts("main *"), page.texts("#offline")) == ([], [])
    enter("mistaken")
    wait_for(lambda: "That token is wrong" in page.texts("#token")[0])
    enter("reader")
    assert page.figures()["MFU"] == "40.0%"
    assert "to see the evidence" in page.texts("#token")[0]
    assert "attend" not in page.texts("main")[0]
    assert all("401" in entry["message"] for entry in page.driver.get_log("browser"))


def test_an_unknown_mfu_is_absent_with_its_reason(page, serve):
    post((daemon := serve()).address, snapshot("job", 10, device_name="Acme 9000"))
    assert list(page.open(daemon.address).figures().values())[:2] == [DASH, "4.1K"]
    assert "Acme 9000" in page.texts(".finding")[0]
    assert page.texts("figcaption") == ["Tokens/s"]


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, cluster):
    for rank in (0, 1):
        long = {"device_name": "y" * 256, "host": "z" * 256}
        post(cluster["node-4"], snapshot("x" * 256, 10, rank=rank, world=2, **long))
    page.open(cluster["node-4"]).when(".runs td")
    page.check_phone_and_colours()
    page.tap(".runs a", "xxx")
    page.when(".ranks td")
    page.check_phone_and_colours()


def test_no_page_can_post_to_a_loopback_daemon(chromium, serve):
    """The daemon's own origin is what a page has once its name has been rebound to loopback."""
    daemon, other = serve(), serve()
    script = """
        const [url, body, done] = arguments;
        const headers = {"Content-Type": "application/json"};
        const post = (mode) => fetch(url, {method: "POST", mode, headers, body});
        Promise.allSettled([post("cors"), post("no-cors")]).then(() => done());"""
    for origin in (other.url, daemon.url):
        chromium.get(f"{origin}/healthz")
        body = json.dumps(snapshot("job", 1))
        chromium.execute_async_script(script, f"{daemon.url}/api/v1/snapshots", body)
    assert (daemon.runs(), daemon.scrape()("snapshots_total", result="denied")) == ({}, 3)


def test_a_cancelled_run_keeps_its_overall_rates(page, serve):
    post_cancelled_run((daemon := serve()).address)
    assert page.open(daemon.address).when(".title .badge") == ["cancelled"]
    assert (page.figures()["MFU"], page.texts(".figures small")[0]) == ("40.0%", "overall")
