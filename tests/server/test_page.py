"""The page at `/`, in headless Chromium."""

import json
import re

import pytest
from pytest import approx

from tests.support.browser import browser, look
from tests.support.processes import Simulator, wait_for
from tests.support.snapshots import (
    ODD_NAMES,
    crashed,
    post,
    post_cancelled_run,
    snapshot,
    with_phases,
)


@pytest.fixture(scope="module")
def chromium():
    driver = browser()
    yield driver
    driver.quit()


@pytest.fixture
def page(chromium):
    """Each visit must load all that it asks for, from the daemon alone, and log no error."""

    class Page:
        js = staticmethod(chromium.execute_script)

        def open(self, address):
            self.origin = f"http://{address}/"
            chromium.get(self.origin)
            return self

        def texts(self, selector):
            found = "[...document.querySelectorAll(arguments[0])]"
            return self.js(
                f"return {found}.filter(e => e.offsetParent).map(e => e.textContent)", selector
            )

        def when(self, selector, count=1):
            return wait_for(lambda: len(texts := self.texts(selector)) >= count and texts)

    look(chromium, 1100, 900)
    chromium.get_log("browser")
    yield (page := Page())
    loaded = page.js("return performance.getEntriesByType('resource').map(e => e.name)")
    assert all(url.startswith(page.origin) for url in loaded)
    chromium.get("about:blank")
    assert [e for e in chromium.get_log("browser") if "ERR_CONNECTION" not in e["message"]] == []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """At minute 20, GPU 3 of node 1 is too hot, and GPU 7 of node 4 is lost."""
    log = tmp_path_factory.mktemp("simulate") / "log"
    simulator = Simulator(log, "--listen", "127.0.0.1:0", "--skip", "20")
    yield simulator.nodes
    simulator.stop()


def test_it_shows_a_simulated_run_with_its_split_charts_and_gpus(page, cluster):
    page.open(cluster["node-1"]).when(".run figure", 2)
    assert page.texts(".run h2") == ["simulated-pretrain"]
    assert page.texts(".badge") == ["simulated", "running"]
    figures = dict(zip(page.texts("dt"), page.texts("dd"), strict=True))
    assert float(figures["MFU"].removesuffix("%")) == approx(28, abs=0.5)
    assert float(figures["Tokens/s"].removesuffix("K")) == approx(24 * 8.192 * 2 / 3, rel=0.02)
    assert "scaled from the 8 that" in page.texts(".title .soft")[0]

    legend = page.texts(".legend")[0]
    shares = [float(share) for share in re.findall(r"([\d.]+)%", legend)]
    assert sum(shares) == approx(100, abs=0.5)
    widths = page.js("return [...document.querySelector('.bar').children].map(e => e.offsetWidth)")
    assert [100 * width / sum(widths) for width in widths] == approx(shares, abs=0.5)
    assert page.texts("figcaption span:first-child") == ["MFU", "Tokens/s"]
    assert page.texts("#gpus tbody tr:first-child td")[::7] == ["3", "slowed by heat"]


def test_a_finding_is_in_words_and_its_rank_comes_first(page, cluster):
    (finding,) = page.open(cluster["node-1"]).when(".finding")
    assert "Rank 3 on simulated-node-1, GPU 3," in finding
    assert page.texts(".run tbody td")[0] == "3"


def test_it_is_live(page, serve):
    daemon = serve()
    assert "perfd.client.report(step, tokens, flops)" in page.open(daemon.address).when("pre")[0]
    post(daemon.address, snapshot("job", 10, client_id="one", total_steps=131))
    assert page.when("dd") == ["40.0%", "4.1K", "1 s", "2 min", "90.9%"]
    assert page.texts("pre") == page.texts("#simulated") == []

    post(daemon.address, snapshot("job", 11, client_id="one", status="finished"))
    assert page.when(".badge.finished")
    assert (page.texts("dt")[0], page.texts("dd")[0]) == ("MFU, overall", "40.0%")

    daemon.kill()
    assert "does not answer" in page.when("#offline")[0]
    assert page.js("return document.body.className") == "stale"


def test_it_shows_the_causes_and_the_phases_and_when_no_rank_is_compared(page, serve):
    daemon = serve()
    post(daemon.address, with_phases("job", 10, world=2))
    assert page.open(daemon.address).when(".legend li", 9)[3:] == [
        *("The unused part, by cause", "kernels 10.0%", "optimizer 20.0%", "generation 30.0%"),
        *("Step time, by phase", "forward 20.0%", "backward 30.0%", "optimizer 20.0%"),
        "generation 30.0%",
    ]
    assert (page.texts("dt")[1], page.texts("dd")[1]) == ("MFU of updates", "57.1%")  # 0.4 / 0.7
    assert "cannot tell whether a rank is slow" in page.texts(".why")[0]


def test_the_names_of_phases_stay_text(page, serve):
    daemon = serve()
    for number, name in enumerate(ODD_NAMES):
        post(daemon.address, with_phases(f"job{number}", 10, name))
    page.open(daemon.address).when(".run h2", len(ODD_NAMES))
    assert {f"{name} 30.0%" for name in ODD_NAMES.values()} <= set(page.texts(".legend li"))
    assert page.js("return document.querySelectorAll('main script, main img').length") == 0


def test_evidence_stays_text_and_a_group_stays_closed(page, serve):
    daemon = serve()
    for number, name in enumerate(ODD_NAMES):
        post(daemon.address, crashed(f"job{number}", name))
    frames = page.open(daemon.address).when(".stack li", len(ODD_NAMES))
    assert frames == [f"{name}:7 in {name}" for name in ODD_NAMES.values()]
    assert page.js("return document.querySelectorAll('main script, main img').length") == 0
    page.js("document.querySelector('summary').click()")
    post(daemon.address, snapshot("later", 10))
    page.when(".run h2", len(ODD_NAMES) + 1)
    assert len(page.texts("details[open]")) == len(ODD_NAMES) - 1


def test_with_a_token_the_page_asks_for_it_before_it_shows_evidence(page, serve):
    daemon = serve("--token", "hunter2")
    daemon.post(crashed("job", "attend"), Authorization="Bearer hunter2")
    page.open(daemon.address).when("#token")
    assert "attend" not in page.texts("main")[0]
    page.js("token.querySelector('input').value = 'hunter2'; token.requestSubmit()")
    assert (page.when(".stack li"), page.texts("#token")) == (["attend:7 in attend"], [])


def test_an_unknown_mfu_is_absent_with_its_reason(page, serve):
    daemon = serve()
    post(daemon.address, snapshot("job", 10, device_name="Acme 9000"))
    assert page.open(daemon.address).when("dd")[:2] == ["\N{EN DASH}", "4.1K"]
    assert "Acme 9000" in page.texts(".finding")[0]
    assert page.texts("figcaption span:first-child") == ["Tokens/s"]


def test_names_stay_text(page, cluster):
    for name in ODD_NAMES:
        for rank in (0, 1):
            odd = {"host": name, "device_name": name}
            post(cluster["node-2"], snapshot(name, 10, rank=rank, world=2, **odd))
    page.open(cluster["node-2"]).when(".run h2", len(ODD_NAMES) + 1)
    for selector in (".run h2", ".run td"):
        assert set(ODD_NAMES.values()) <= set(page.texts(selector))
    assert page.js("return document.querySelectorAll('main script, main img').length") == 0
    assert page.js("return document.title") == "perfd"


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, chromium, cluster):
    post(cluster["node-4"], snapshot("x" * 256, 10, device_name="y" * 256))
    page.open(cluster["node-4"]).when("#gpus td")
    brightness = {}
    for is_dark in (False, True):
        look(chromium, 360, 740, is_dark=is_dark)
        assert page.js("return document.documentElement.scrollWidth") <= 360
        colour = page.js("return getComputedStyle(document.body).backgroundColor")
        brightness[is_dark] = int(colour.removeprefix("rgb(").split(",")[0])
    assert brightness[True] < 50 < 200 < brightness[False]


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
    assert page.open(daemon.address).when(".run .badge") == ["cancelled"]
    assert (page.texts("dt")[0], page.texts("dd")[0]) == ("MFU, overall", "40.0%")
