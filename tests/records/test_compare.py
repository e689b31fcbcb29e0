import json

import pytest
from pytest import approx

from tests.records.launches import record_of
from tests.support.recording import write


@pytest.fixture
def compare(perfd, tmp_path):
    def call(baseline, candidate, *flags):
        records = record_of(**baseline), record_of(**candidate)
        return perfd("compare", *write(tmp_path, records), *flags)

    return call


def test_it_says_how_many_points_each_cause_took(compare):
    """A step grows from 1 s to 1.25 s. Three quarters of that are communication."""
    slower = {"transfer": 0.1 + 0.1875, "data": 0.0625}
    result = compare({}, slower)
    assert result.code == 0
    assert result.out.startswith("MFU fell from 40% to 32%; 6 points of that is communication.\n")
    shown = json.loads(compare({}, slower, "--json").out)
    changes = {cause["cause"]: cause["mfu_change"] for cause in shown["causes"]}
    assert changes == approx({"communication": -0.06, "data": -0.02}, abs=1e-4)
    assert shown["figures"]["tokens_per_second"] == approx(
        {"baseline": 2000, "candidate": 1600, "change_ratio": -0.2}
    )
    assert [finding["cause"] for finding in shown["new_findings"]] == ["communication"]
    assert compare(slower, {}).out.startswith("MFU rose from 32% to 40%; 6 points of that is comm")


def test_a_gain_does_not_hide_a_loss(compare):
    assert compare({"data": 0.25}, {"transfer": 0.6}).out.splitlines()[0] == (
        "MFU fell from 32% to 26.7%. The main cause is communication, with 10.7 points. "
        "Other causes gained 5.3."
    )


@pytest.mark.parametrize(
    ("transfer", "limit", "code"),
    [
        (0.1, "0", 0),
        (0.05, "0%", 0),
        (0.35, "20%", 0),
        (0.35, "0.21", 0),
        (0.35, "19.9%", 3),
        (0.35, " 5 % ", 3),
    ],
)
def test_the_gate_limits_the_fall_as_a_share_of_the_baseline(compare, transfer, limit, code):
    result = compare({}, {"transfer": transfer}, "--max-drop", limit)
    assert (result.code, "failed" in result.out.splitlines()[-1]) == (code, bool(code))


@pytest.mark.parametrize("limit", ["5", "-1%", "nan", "5,5%", ""])
def test_an_unclear_limit_is_refused(compare, limit):
    result = compare({}, {}, f"--max-drop={limit}")
    assert (result.code, "such as 30%" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("candidate", "why"),
    [
        ({"peak_tflops": 900}, "different peaks: 1000 TFLOP/s (sim, bf16) and 900 TFLOP/s"),
        ({"attention": "full"}, 'the attention convention was "causal", and is now "full"'),
        ({"flops": None}, "The candidate has no MFU. One rank or more reports no valid flops"),
        ({"flops": 4e15}, "has an MFU of 400%, so its FLOPs or its peak are wrong"),
    ],
)
def test_mfus_that_cannot_be_compared_are_not_and_fail_the_gate(compare, candidate, why):
    baseline = {"attention": "causal"}
    result = compare(baseline, baseline | candidate)
    assert (result.code, why in result.out.splitlines()[0]) == (0, True)
    assert ["tokens/s", "2,000", "2,000"] in [line.split()[:3] for line in result.out.splitlines()]
    gated = compare(baseline, baseline | candidate, "--max-drop", "99%", "--json")
    shown = json.loads(gated.out)
    assert (gated.code, shown["comparable"], shown["causes"]) == (3, False, [])
    assert shown["figures"]["mfu_ratio"]["change_ratio"] is None


def test_counted_flops_are_not_compared_with_a_formula(perfd, tmp_path):
    records = [record_of(), record_of()]
    for record, source in zip(records, ("formula", "counted"), strict=True):
        record["summary"]["flops_source"] = source
    assert "different conventions" in perfd("compare", *write(tmp_path, records)).out


def test_a_summary_of_nothing_fails_the_gate(perfd, tmp_path):
    (empty := tmp_path / "empty.json").write_text(
        '{"version": 1, "exit_code": 0, "wall_seconds": 2, "runs": []}'
    )
    result = perfd("compare", *write(tmp_path, [record_of()]), empty, "--max-drop", "5%")
    assert (result.code, "nothing was reported" in result.out) == (3, True)


@pytest.mark.parametrize(("status", "why"), [(None, "did not end"), ("failed", "failed")])
def test_a_candidate_that_went_wrong_fails_the_gate(compare, status, why):
    result = compare({}, {"status": status}, "--max-drop", "5%")
    assert (result.code, result.out.splitlines()[-1]) == (
        3,
        f"--max-drop 5% failed: the candidate {why}.",
    )


def test_one_name_twice_compares_its_two_latest_launches(perfd):
    write(perfd.folder, [record_of(transfer=1.1)])
    assert "has only one launch" in perfd("compare", "job", "job").err
    write(perfd.folder, [record_of(at=1000), record_of(at=2000, transfer=0.35)])
    assert perfd("compare", "job", "job").out.startswith("MFU fell from 40% to 32%")
