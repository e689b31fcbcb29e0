"""The systemd unit and the shell scripts, by their own checkers."""

import sys
from pathlib import Path

from tests.support.processes import ROOT, require, run

DEPLOY = ROOT / "deploy"


def test_systemd_accepts_the_unit(tmp_path):
    require("systemd-analyze")
    unit, installed = tmp_path / "perfd.service", str(Path(sys.executable).parent)
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/perfd/bin", installed))
    result = run(["systemd-analyze", "verify", unit])
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_shellcheck_accepts_the_scripts():
    require("shellcheck")
    result = run(["shellcheck", DEPLOY / "slurm/train.sbatch", DEPLOY / "docker/entrypoint.sh"])
    assert result.returncode == 0, result.stdout


def test_the_images_health_check_finds_a_daemon(daemon):
    script = ROOT / "deploy/docker/healthcheck.py"
    result = run([sys.executable, script], {"PERFD_LISTEN": daemon.address})
    assert (result.returncode, result.stderr) == (0, "")
