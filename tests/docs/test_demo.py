"""Runs `make demo`, and then the commands that it prints."""

import json
import os
import re
import sys
from pathlib import Path

from tests.support.processes import ROOT, require, run

BIN = Path(sys.executable).parent
SCRIPT = ROOT / "examples/train_gpt.py"


def make(folder, *arguments):
    require("make")
    command = ["make", "--file", ROOT / "Makefile", f"BIN={BIN}", "demo", *arguments]
    result = run(command, {"MAKEFLAGS": "", "CUDA_VISIBLE_DEVICES": ""}, timeout=300, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def test_the_demo_installs_only_torch_and_perfd_and_shows_it(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    commands = make(tmp_path, "--dry-run", "TORCH=torch").stdout

    assert re.findall(r"pip install (.*)", commands) == ["torch", "--editable '.[torch]'"]


def test_the_demos_script_knows_nothing_of_perfd():
    assert "perfd" not in SCRIPT.read_text()


def test_the_demo_finds_the_slow_loader_and_its_next_step_fixes_it(tmp_path):
    script = f"DEMO_SCRIPT={SCRIPT} --steps 20"
    result = make(tmp_path, "--assume-old=.venv/demo-installed", script)

    assert re.search(r"^  MFU +[\d.]+%", result.stderr, re.MULTILINE)
    assert re.search(r"^  loss +data, .* Add loader workers", result.stderr, re.MULTILINE)

    activate, *commands = re.findall(r"^  (\S.*)", result.stdout.split("== Next")[1], re.MULTILINE)
    assert activate == "source .venv/bin/activate"
    env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    fixed = run(["sh", "-ec", "\n".join(commands)], env, timeout=300, cwd=tmp_path)
    assert fixed.returncode == 0, fixed.stderr
    assert "--workers 2" in fixed.stdout  # the comparison shows both commands
    records = sorted((tmp_path / "records").glob("*.json"))
    before, after = (json.loads(path.read_text())["summary"] for path in records)
    assert before["peak_source"] == "measured"
    assert after["phase_ratio"]["data"] < before["phase_ratio"]["data"] / 2

    guide = (ROOT / "docs/getting-started.md").read_text()
    for command in commands:
        assert command.replace(f"{SCRIPT} --steps 20", "examples/train_gpt.py") in guide
