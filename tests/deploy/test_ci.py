"""The GitHub workflow, and `.ci/run` on a PATH that has only stand-ins for its programs."""

import re
import shutil

import pytest
import yaml

from tests.support.processes import ROOT, require, run

SCRIPT, WORKFLOW = ROOT / ".ci/run", ROOT / ".github/workflows/ci.yml"
FROM_CONDA = ("actionlint", "docker-compose", "helm", "etcd", "kube-apiserver", "kubectl")


@pytest.fixture
def ci(tmp_path):
    """Runs a copy of the script where these programs exist. Returns its result and their calls."""
    programs, calls = tmp_path / "bin", tmp_path / "calls"
    programs.mkdir()
    calls.touch()
    (tmp_path / ".ci").mkdir()
    script = shutil.copy(SCRIPT, tmp_path / ".ci")
    for name in ("bash", "dirname", "env", "ln", "mkdir"):
        (programs / name).symlink_to(shutil.which(name))

    def run_with(*installed):
        for name in ("apt-get", "sudo", "make", "curl", "wget", *installed):
            (programs / name).write_text(f'#!/bin/sh\necho {name} "$@" >>"{calls}"\n')
            (programs / name).chmod(0o755)
        result = run([script], {"PATH": programs})
        return result, [line for line in calls.read_text().splitlines() if line != "python3.8 -V"]

    return run_with


def test_actionlint_accepts_the_workflow():
    require("actionlint")
    result = run(["actionlint", WORKFLOW], cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_workflow_only_reads_and_runs_the_script_with_the_cpu_build_of_its_torch():
    workflow = yaml.safe_load(WORKFLOW.read_text())
    (job,) = workflow["jobs"].values()
    assert (workflow["permissions"], job["timeout-minutes"] <= 60) == ({"contents": "read"}, True)
    (step,) = (each for each in job["steps"] if each.get("run") == ".ci/run")
    torch = re.search(r"TORCH:-(\S+)\}", SCRIPT.read_text())[1]
    assert step["env"]["TORCH"].split()[0] == f"{torch}+cpu"


def test_shellcheck_accepts_the_script():
    require("shellcheck")
    result = run(["shellcheck", SCRIPT])
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("installed", "named"),
    [
        ((*(name for name in FROM_CONDA if name != "helm"), "python3.8"), "kubernetes-helm"),
        (FROM_CONDA, "python=3.8"),
    ],
)
def test_without_micromamba_it_says_what_to_install_and_does_nothing(ci, installed, named):
    result, calls = ci(*installed)
    assert (result.returncode, calls) == (1, [])
    assert f"from conda-forge: {named}\n" in result.stderr
    assert "Install micromamba" in result.stderr


def test_it_needs_no_micromamba_if_the_programs_are_installed(ci):
    result, calls = ci(*FROM_CONDA, "python3.8")
    assert (result.returncode, calls[-1]) == (0, "make test"), result.stderr


def test_with_micromamba_it_installs_the_missing_programs(ci):
    result, calls = ci("micromamba")
    assert (result.returncode, calls[-1]) == (0, "make test"), result.stderr
    programs, python = (call.split() for call in calls if call.startswith("micromamba create"))
    assert ("actionlint" in programs, "python=3.8" in python) == (True, True)


def test_it_adds_to_an_earlier_environment_and_does_not_replace_it(ci, tmp_path):
    (tmp_path / "build/conda/conda-meta").mkdir(parents=True)
    _, calls = ci("micromamba", "python3.8", *(name for name in FROM_CONDA if name != "actionlint"))
    (call,) = (each for each in calls if each.startswith("micromamba"))
    assert re.fullmatch(r"micromamba install .* conda-forge actionlint", call)
