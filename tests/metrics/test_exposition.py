from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from perfd.metrics import reference
from perfd.metrics.catalog import GROUPS
from tests.metrics.golden import golden_scrape
from tests.support.processes import ROOT, require, run
from tests.support.series import Series

GOLDEN = Path(__file__).with_name("golden.prom").read_text(encoding="utf-8")


def test_the_scrape_is_the_golden_one():
    # Parsed, since releases of prometheus_client spell large numbers differently.
    now, golden = (list(text_string_to_metric_families(text)) for text in (golden_scrape(), GOLDEN))
    assert now == golden, "if the change is meant, run `make docs`"


def test_the_golden_scrape_is_clean_under_promtool():
    require("promtool")
    result = run(["promtool", "check", "metrics"], input=GOLDEN)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_golden_scrape_holds_every_metric_and_no_label_of_prometheuss():
    samples = Series(GOLDEN).samples
    defined = {group.prefix + metric.name for group in GROUPS for metric in group.metrics}
    assert {sample.name for sample in samples} == defined
    labels = {label for sample in samples for label in sample.labels}
    assert not labels & {"job", "instance", "pod", "namespace", "step", "pid", "attempt"}


def test_a_runs_name_stays_text():
    runs = {sample.labels["run"] for sample in Series(GOLDEN).find("run_info")}
    assert runs == {"grpo", "llama", "pipeline", 'a "quoted\\"\n模型'}


def test_the_metric_reference_is_current():
    assert (ROOT / "docs/metrics.md").read_text() == reference.markdown(), "run `make docs`"
