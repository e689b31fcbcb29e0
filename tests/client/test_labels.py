"""The labels that say who owns a run, from the trainer to the scrape and the record."""

import getpass
import json
import sys

import pytest

from perfd._labels import MAX_LABELS
from perfd.client._environment import owner
from perfd.client._options import resolve, wrong_variables
from perfd.server.intake import RequestError, parse_snapshot
from tests.support.processes import PERFD, run

TRAINER = """
import time, perfd
perfd.client.init("job", labels={"project": "x", "cost-center": 7})
for step in range(3):
    perfd.client.report(step, 10)
    time.sleep(0.01)
perfd.client.finish()
"""
SLURM = {
    "SLURM_JOB_USER": "u1",
    "SLURM_JOB_ID": "42",
    "SLURM_JOB_ACCOUNT": "lab",
    "SLURM_JOB_PARTITION": "gpu",
}


@pytest.mark.parametrize(
    "text",
    [
        "team=vision,project=x y",
        " team = vision , project=x y, ",
        '"team=vision,project=x y"',
        "team='vision',project=\"x y\"",
        "team=vision\r\nproject=x y\r\n",
    ],
)
def test_the_variable_is_read_as_people_type_it(text):
    assert resolve({}, {"PERFD_LABELS": text}).labels == {"team": "vision", "project": "x y"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vision", "KEY=VALUE"),
        ("team=vision project=x", "commas"),
        ("team=vision;project=x", "commas"),
        ("team=vision  # ours", "must not have a comment"),
        ("=vision", "keys of 1 to 64"),
        ("team=" + "v" * 257, "at most 256"),
        ("team=\x1b[31m", "printable"),
        ("a-b=1,a.b=2", "label_a_b"),
        (",".join(f"k{n}=v" for n in range(17)), "at most 16"),
    ],
)
def test_a_wrong_variable_is_ignored_with_its_cause(text, cause):
    ((variable, problem),) = wrong_variables({"PERFD_LABELS": text})
    assert (variable, cause in problem) == ("PERFD_LABELS", True)
    assert resolve({"labels": {"a": "b"}}, {"PERFD_LABELS": text}).labels == {"a": "b"}


@pytest.mark.parametrize("labels", [["team"], {1: "a"}, {"team": ["a"]}, {"": "a"}])
def test_a_wrong_argument_raises(labels):
    with pytest.raises((TypeError, ValueError), match="perfd: labels must"):
        resolve({"labels": labels}, {})


def test_the_script_wins_over_the_variable_for_one_key():
    options = resolve({"labels": {"a-b": "script"}}, {"PERFD_LABELS": "a_b=variable,team=t"})
    assert options.labels == {"a-b": "script", "team": "t"}
    full = {f"k{n}": "v" for n in range(MAX_LABELS)}
    assert resolve({"labels": full}, {"PERFD_LABELS": "team=t"}).labels == full


def test_without_slurm_it_finds_the_login_name_and_the_pods_namespace(tmp_path, monkeypatch):
    (tmp_path / "namespace").write_text("training\n")
    monkeypatch.setattr(owner, "_NAMESPACE_FILE", str(tmp_path / "namespace"))
    assert owner.find_labels({}) == {"user": getpass.getuser(), "k8s_namespace": "training"}


def test_a_user_without_a_name_has_no_label(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: {}["uid not found"])
    assert "user" not in owner.find_labels({})


def test_they_reach_the_api_the_scrape_and_the_record(daemon, tmp_path):
    hostile = '<b>"x"`\\'
    given = f"team={hostile},slurm_partition=,k8s_namespace=n"
    env = {**SLURM, "PERFD_URL": f"http://{daemon.address}", "PERFD_LABELS": given}
    records = f"--records={tmp_path}"
    result = run([*PERFD, "run", records, "--", sys.executable, "-c", TRAINER], env)
    assert result.returncode == 0, result.stderr

    same = {"project": "x", "team": hostile, "k8s_namespace": "n"}
    same |= {"user": "u1", "slurm_job": "42", "slurm_account": "lab"}
    (view,) = daemon.runs().values()
    assert view["labels"] == {**same, "cost-center": "7"}
    (series,) = daemon.scrape().find("run_labels")
    named = {f"label_{key}": value for key, value in same.items()}
    assert (series.labels, series.value) == ({"run": "job", "label_cost_center": "7", **named}, 1)

    def listed(label):
        return json.loads(run([*PERFD, "runs", records, "--json", f"--label={label}"]).stdout)[
            "runs"
        ]

    assert [each["labels"] for each in listed("project=x,user=u1")] == [view["labels"]]
    assert listed("project=y") == []
    assert "project=x, cost-center=7" in run([*PERFD, "report", records]).stdout


def test_a_new_attempt_brings_its_own_labels(sim):
    sim.train(ranks := sim.job(2, labels={"slurm_job": "1"}), 3)
    for rank in ranks:
        rank.end("failed")
    sim.wait(5)
    sim.train(sim.job(2, labels={"slurm_job": "2"}), 3)
    assert sim.view().labels == {"slurm_job": "2"}


def test_the_daemon_refuses_too_many_and_exports_odd_keys_once(sim):
    snapshot = {"run": "job", "client_id": "c", "sequence": 0, "age_seconds": 0}
    with pytest.raises(RequestError) as refusal:
        parse_snapshot(json.dumps({**snapshot, "labels": dict.fromkeys(range(22), "v")}).encode())
    assert refusal.value.limit == "labels"
    sim.deliver(json.dumps({**snapshot, "labels": {"é\n": "a", "__": "b", "x": ""}}).encode())
    (series,) = sim.scrape().find("run_labels")
    assert series.labels == {"run": "job", "label___": "b"}
