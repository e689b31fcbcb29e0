"""The file of `perfd report --html`, in headless Chromium."""

import json
import time

import pytest

from perfd.cli import main
from tests.support.browser import look
from tests.support.processes import ROOT
from tests.support.recording import Recordings, write
from tests.support.simulation import UNIX_OFFSET
from tests.support.snapshots import ODD_NAMES

SAMPLE = ROOT / "tests/compatibility/record-1.json"
NAMES = {**ODD_NAMES, **{name: name for name in ("</script><!--<script>", "</pre>$text ${data}")}}


@pytest.fixture
def report(page, tmp_path):
    def visit(*arguments):
        path = tmp_path / "report.html"
        assert main(["report", "--html", *map(str, (path, *arguments))]) == 0
        return page.visit(path.as_uri())

    return visit


def test_it_stands_alone_and_has_every_part(report):
    page, stored = report(SAMPLE, "--price", 3600), json.loads(SAMPLE.read_bytes())
    cost = 4 * (stored["end_time"] - stored["start_time"])
    assert page.figures()["Cost"] == f"{cost:.2f}"
    titles = [title.partition(",")[0] for title in page.texts("h3")]
    assert titles == [
        *("Findings at the end", "Over time", "Where the peak went", "What happened"),
        *("Evidence of the crash", "4 ranks"),
    ]
    assert sum(map(float, page.column(".causes", 5))) == pytest.approx(cost, abs=0.5)
    assert page.texts(".stack li")[-1] == "model.py:41 in forward"
    assert page.js("return performance.getEntriesByType('resource').length") == 0
    page.click(".causes th button", "Cause")
    assert page.column(".causes") == sorted(page.column(".causes"))
    page.hover(".ranks th button", "Time/FLOP")
    assert "median rank" in page.texts(".tip")[0]
    page.check_phone_and_colours()


@pytest.mark.parametrize(("action", "width"), [("hover", 1100), ("tap", 360)])
def test_a_dip_gives_its_value_and_its_clock_time(report, sim, tmp_path, action, width):
    """From 800 s to 816 s of 1600 s, the steps take four times as long."""
    daemons, ranks = Recordings(sim), sim.job(1)
    for steps, seconds in ((800, 1), (4, 4), (784, 1)):
        sim.train(ranks, steps, seconds=seconds)
    ranks[0].end()
    page = report(*write(tmp_path, daemons.central.records))
    look(page.driver, width, 800)
    getattr(page, action)(".plot", "", 0.512)
    moments = (time.localtime(UNIX_OFFSET + 1000 + seconds) for seconds in range(800, 816))
    assert page.texts(".tip b") == ["MFU 10.0%"]
    assert page.texts(".tip div")[0][-8:] in {time.strftime("%H:%M:%S", each) for each in moments}


def hostile(name):
    """Return the sample with every text that a user can choose set to `name`."""
    texts = {
        *("run", "host", "device", "attention", "precision", "message", "title", "file"),
        *("function", "advice", "cause", "exception", "state", "kind", "peak_source"),
    }

    def changed(value, key=""):
        if isinstance(value, dict):
            return {name if k == "optimizer" else k: changed(v, k) for k, v in value.items()}
        if isinstance(value, list):
            return [changed(each) for each in value]
        return name if key in texts and isinstance(value, str) else value

    return changed(json.loads(SAMPLE.read_bytes())) | {"command": [name], "id": name.encode().hex()}


def test_hostile_names_stay_text_with_scripts_and_without(report, tmp_path, chromium):
    page = report(*write(tmp_path, [hostile(name) for name in NAMES]))
    for selector in (
        ".run h2",
        ".ranks td",
        ".causes td",
        ".finding",
        ".what",
        ".evidence summary",
    ):
        assert set(NAMES.values()) <= set(page.texts(selector)), selector
    assert not page.has_foreign_elements()
    assert chromium.title == "<script>document.title='run'</script> \N{MIDDLE DOT} perfd report"

    chromium.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        chromium.refresh()
        (text,) = page.texts("main > pre")
    finally:
        chromium.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert all(f"  host       {shown}\n" in text for shown in NAMES.values())


def test_an_old_summary_and_a_command_without_a_run_are_shown(report, tmp_path):
    (empty := tmp_path / "empty.json").write_text(
        '{"version": 1, "exit_code": 1, "wall_seconds": 2, "runs": []}'
    )
    page = report(SAMPLE.with_name("summary-81f5a2f.json"), empty)
    assert page.texts(".run h2") == ["simulated-job", "A command without a run"]
    assert (page.texts("h3"), page.texts(".title .badge")) == (
        ["Where the peak went"],
        ["finished", "failed"],
    )
