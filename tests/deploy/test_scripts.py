"""The systemd unit and the shell scripts, by their own checkers.

Outside this suite, the unit has started and stopped under systemd, without StateDirectory. The
Slurm job has run with two CPU ranks: with a cancel, with a failure, and with --cpus-per-task.
"""

import os
import re
import sys
from pathlib import Path

import yaml

from perfd.cli import _build_parser
from perfd.server.settings import read_settings
from tests.support.processes import ROOT, require, run

DEPLOY = ROOT / "deploy"


def test_systemd_accepts_the_unit(tmp_path):
    require("systemd-analyze")
    unit, installed = tmp_path / "perfd.service", str(Path(sys.executable).parent)
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/perfd/bin", installed))
    result = run(["systemd-analyze", "verify", unit])
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_the_unit_and_the_sidecar_tell_the_daemon_their_memory_limits():
    unit = (DEPLOY / "systemd/perfd.service").read_text()
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M))
    mebibytes = int(re.search(r"^MemoryMax=(\d+)M$", unit, re.M)[1])  # systemd's M is 1024 x 1024
    assert read_settings({}, variables).max_memory == mebibytes * 2**20

    pod = yaml.safe_load((DEPLOY / "kubernetes/sidecar.yaml").read_text())
    (daemon,) = pod["spec"]["initContainers"]
    limit = daemon["resources"]["limits"]["memory"]
    assert {"name": "PERFD_MAX_MEMORY", "value": limit} in daemon["env"]


def test_the_unit_keeps_records_in_its_state_folder():
    unit = (DEPLOY / "systemd/perfd.service").read_text()
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M))
    state = re.search(r"^StateDirectory=(.*)", unit, re.M)[1]
    assert read_settings({}, variables).records == f"/var/lib/{state}"


def test_the_slurm_job_limits_its_daemons_and_passes_no_signal_on():
    script = (DEPLOY / "slurm/train.sbatch").read_text()
    commands = re.findall(r"^srun --overlap \S+ perfd (.*) [&\\]$", script, re.M)
    serve, supervise = (_build_parser().parse_args(command.split()) for command in commands)
    assert (serve.max_memory, 15 < serve.linger < 30) == ("512Mi", True)  # a scrape, and KillWait
    assert supervise.no_forward_signals


def test_the_slurm_job_asks_for_cpus_and_passes_them_to_its_steps(tmp_path):
    script, log = DEPLOY / "slurm/train.sbatch", tmp_path / "steps"
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script.read_text(), re.M))
    assert int(asked["cpus-per-task"]) >= 2 * int(asked["gpus-per-node"])
    stubs = {"srun": f'echo "$*" >>{log}', "scontrol": "echo node1", "scancel": "", "sleep": ""}
    for name, code in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    job = {f"SLURM_JOB_{name}": 1 for name in ("NAME", "ID", "NODELIST", "NUM_NODES")}
    paths = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TARGETS_FOLDER": tmp_path}
    result = run(["bash", script, "train.py"], job | paths | {"SLURM_CPUS_PER_TASK": 12})
    assert (result.returncode, result.stderr) == (0, "")
    steps = re.findall(r"--cpus-per-task=(\d+) perfd (\w+)", log.read_text())
    assert sorted(steps) == [("12", "run"), ("12", "serve")]


def test_shellcheck_accepts_the_scripts():
    require("shellcheck")
    result = run(["shellcheck", DEPLOY / "slurm/train.sbatch", DEPLOY / "docker/entrypoint.sh"])
    assert result.returncode == 0, result.stdout


def test_the_images_health_check_finds_a_daemon(daemon):
    script = ROOT / "deploy/docker/healthcheck.py"
    result = run([sys.executable, script], {"PERFD_LISTEN": daemon.address})
    assert (result.returncode, result.stderr) == (0, "")
