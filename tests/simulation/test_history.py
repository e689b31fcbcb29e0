"""`perfd simulate --history`, and the alerts that its script sets off."""

import os
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import PERFD, run
from tests.support.rule_cases import ALERTS, SCRAPE_SECONDS, RuleCase

# By the minute of the script, as docs/simulate.md tells it.
FINETUNE = ["PerfdSlowInput", "PerfdImbalance", "PerfdBottleneck"]
XID = ["PerfdGpuXid", "PerfdGpuFaulty"]
HOT = ["PerfdGpuThermalThrottling", "PerfdSlowDevice", *XID]
BAD_ROW = [*XID, "PerfdGpuEccErrors", "PerfdGpuRemapPending"]
FIRING = {
    1: [],
    6: ["PerfdRunStopped", "PerfdRunStalled", "PerfdRankHung"],
    10: ["PerfdUnknownPeak"],
    13: FINETUNE,
    20.5: [*FINETUNE, *HOT, "PerfdImplausibleMfu", "PerfdGpuLost"],
    29: [*FINETUNE, *HOT, "PerfdMfuDrop", "PerfdDuplicateRun", "PerfdRefusals"],
    39.5: [
        *(*FINETUNE, "PerfdDaemonDown", "PerfdRunStopped", "PerfdRunStalled", "PerfdRanksMissing"),
        *(*["PerfdRankHung"] * 8, "PerfdStageSlowdown", *BAD_ROW),
    ],
    42.5: [
        *(*FINETUNE, "PerfdDaemonDown", "PerfdRunStopped", "PerfdRunDown", *BAD_ROW),
        *("PerfdGpuRemapFailed", "PerfdSlowHost"),
    ],
    46: [*FINETUNE, *XID, "PerfdSlowHost"],
    51: ["PerfdRunSilent", "PerfdRankThrottled", *XID],
    57: [
        *("PerfdRunRestarting", "PerfdNvmlStuck", "PerfdNoGpus", "PerfdSlowdown"),
        "PerfdSlowPipelineStage",
    ],
}


def test_the_script_sets_off_every_alert_at_its_time_and_none_for_the_cancelled_job(
    histories, tmp_path
):
    history, case = histories["per node"], RuleCase()
    began_at = history.at(0)
    for line in history.path.read_text().splitlines()[:-1]:
        series, value, moment = line.rsplit(" ", 2)
        scrape, between = divmod(int(moment) - began_at, SCRAPE_SECONDS)
        if not between:
            is_a_time = series.startswith("perfd_gpu_xid_last_seen")  # promtool's begins at 0
            case.series[series][scrape] = float(value) - began_at * is_a_time
    for minute, names in FIRING.items():
        case.expect_firing(round(minute * 60 / SCRAPE_SECONDS), names)
    trial, last = f'run="{history.name("trial")}"', max(FIRING) * 60 // SCRAPE_SECONDS
    case.expect_query(last, f"max(max_over_time(run:perfd_state:code{{{trial}}}[1h]))", [({}, 9)])
    case.expect_query(last, f"count_over_time(ALERTS{{{trial}}}[1h])", [])  # not even pending
    case.verify(tmp_path)
    assert {name for names in FIRING.values() for name in names} == set(ALERTS)


def test_a_history_ends_now_and_is_marked_throughout(tmp_path):
    before, path = time.time(), tmp_path / "history.om"
    result = run([*PERFD, "simulate", "--history", path, "--hours", "0.05", "--nodes", "5"])
    assert (result.returncode, os.listdir(tmp_path)) == (0, ["history.om"])
    text = path.read_text()
    moments = {int(line.split()[-1]) for line in text.splitlines()[:-1]}
    assert len(moments) == 12
    assert before - 16 <= max(moments) <= time.time()

    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert {s.labels["instance"] for s in samples} == {f"simulated-node-{n}" for n in range(1, 6)}
    for label in ("run", "host", "name", "driver"):
        values = {s.labels[label] for s in samples if label in s.labels}
        assert {"simulated" in value for value in values} == {True}
    assert {s.value for s in samples if s.name == "perfd_run_simulated"} == {1}
