"""Each way to install gives a perfd that works outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.dashboards import bundle
from tests.support.processes import H100, ROOT, contents, require, run
from tests.support.stubs import Stub

TRAINER = "import perfd; perfd.client.report(1, 5); print(perfd.__file__)"


def check(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's package, since a build writes beside its source."""
    require("git")
    folder = tmp_path_factory.mktemp("source")
    caches = shutil.ignore_patterns("__pycache__")
    for name in ("perfd", "grafana"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        check("git", *settings, *arguments, cwd=folder)
    return folder


def new_environment(folder):
    check(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("venv"))


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_an_installed_perfd_runs_a_trainer(source, programs, tmp_path, way):
    target = {"folder": source, "git": f"git+{source.as_uri()}"}.get(way)
    if way == "wheel":  # from an sdist
        check(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (target,) = tmp_path.glob("*.whl")
    check(programs / "pip", "uninstall", "--quiet", "--yes", "perfd")
    check(programs / "pip", "install", "--quiet", target)

    command = [programs / "perfd", "run", "--summary", "s.json", programs / "python", "-c", TRAINER]
    with Stub("down") as stub:
        result = run(command, {"PERFD_URL": stub.url, "PERFD_DEVICE_NAME": H100}, cwd=tmp_path)
    assert result.stdout.startswith(str(programs.parent)), result.stderr
    (figures,) = json.loads((tmp_path / "s.json").read_text())["runs"]
    assert (figures["trained_tokens"], figures["device_peak_flops_per_second"]) == (5, 989.4e12)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))

    check(programs / "perfd", "dashboards", tmp_path / "out", cwd=tmp_path)
    assert contents(tmp_path / "out") == bundle()
    check(programs / "perfd", "dashboards", "--use-rules", tmp_path / "fast", cwd=tmp_path)
    assert contents(tmp_path / "fast") == bundle("dashboards-with-rules")


def test_without_dependencies_the_client_works_and_the_daemon_says_why_not(source, serve, tmp_path):
    programs, daemon = new_environment(tmp_path / "venv"), serve()
    check(programs / "pip", "install", "--quiet", "--no-deps", source)
    run([programs / "python", "-c", TRAINER], daemon.env, cwd=tmp_path)
    assert daemon.scrape()("run_trained_tokens") == 5
    (line,) = run([programs / "perfd", "serve"], cwd=tmp_path).stderr.splitlines()
    assert "install perfd without --no-deps" in line
    doctor = run([programs / "perfd", "doctor"], daemon.env, cwd=tmp_path)
    assert (doctor.returncode, "accepts this machine's writes" in doctor.stdout) == (0, True)
