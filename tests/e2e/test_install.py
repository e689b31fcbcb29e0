"""Each way to install gives a perfd that works outside the checkout."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import perfd
from tests.support.dashboards import bundle
from tests.support.processes import H100, ROOT, contents, require, run
from tests.support.stubs import Stub

TRAINER = "import perfd; perfd.client.report(1, 5); print(perfd.__file__)"
BUILD_FOLDERS, BUILD_FILES = ("perfd", "grafana"), ("pyproject.toml", "setup.py", "README.md")


def check(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A clone of the working tree's package, since a build writes beside its source.

    As on Windows, git writes a small text file in place of any symbolic link.
    """
    require("git")
    folder = tmp_path_factory.mktemp("source")
    caches = shutil.ignore_patterns("__pycache__")
    for name in BUILD_FOLDERS:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
    for name in (*BUILD_FILES, ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        check("git", *settings, *arguments, cwd=folder)
    clone = tmp_path_factory.mktemp("clone")
    check("git", "clone", "--config", "core.symlinks=false", folder, clone)
    return clone


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """`build` makes an sdist, and then the wheel from that sdist."""
    folder = tmp_path_factory.mktemp("dist")
    check(sys.executable, "-m", "build", "--outdir", folder, source)
    (path,) = folder.glob("*.whl")
    return path


def new_environment(folder):
    check(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("venv"))


@pytest.mark.parametrize("way", ["folder", "wheel", "git", "editable"])
def test_an_installed_perfd_runs_a_trainer(source, wheel, programs, tmp_path, way):
    target = {
        "folder": source,
        "wheel": wheel,
        "git": f"git+{source.as_uri()}",
        "editable": f"--editable={source}",
    }[way]
    check(programs / "pip", "uninstall", "--quiet", "--yes", "perfd")
    check(programs / "pip", "install", "--quiet", target)

    command = [programs / "perfd", "run", "--summary", "s.json", programs / "python", "-c", TRAINER]
    with Stub("down") as stub:
        result = run(command, {"PERFD_URL": stub.url, "PERFD_DEVICE_NAME": H100}, cwd=tmp_path)
    home = source if way == "editable" else programs.parent
    assert result.stdout.startswith(str(home)), result.stderr
    (figures,) = json.loads((tmp_path / "s.json").read_text())["runs"]
    assert (figures["trained_tokens"], figures["device_peak_flops_per_second"]) == (5, 989.4e12)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))

    check(programs / "perfd", "dashboards", tmp_path / "out", cwd=tmp_path)
    assert contents(tmp_path / "out") == bundle()
    check(programs / "perfd", "dashboards", "--use-rules", tmp_path / "fast", cwd=tmp_path)
    assert contents(tmp_path / "fast") == bundle("dashboards-with-rules")


def test_the_wheel_holds_the_package_and_the_grafana_folder_and_nothing_else(source, wheel):
    tracked = run(["git", "ls-files", *BUILD_FOLDERS], cwd=source).stdout.split()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {re.sub(r"^grafana/", "perfd/grafana/", name) for name in tracked}


def test_the_wheel_describes_the_project(wheel):
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    metadata = distribution.metadata
    assert (metadata["Name"], metadata["Version"]) == ("perfd", perfd.__version__)
    assert set(metadata.get_all("Provides-Extra")) == {"torch", "dev", "bench"}
    assert "mfu" in metadata["Keywords"].split(",")
    oldest = metadata["Requires-Python"].removeprefix(">=")
    assert f"Programming Language :: Python :: {oldest}" in metadata.get_all("Classifier")


def test_the_image_is_built_from_the_same_files():
    before_the_install = (ROOT / "Dockerfile").read_text().partition("\nRUN ")[0]
    copied = " ".join(re.findall(r"^COPY (.+) \S+$", before_the_install, re.M)).split()
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    assert {*BUILD_FOLDERS, *BUILD_FILES} == set(copied) <= set(allowed)


def test_without_dependencies_the_client_works_and_the_daemon_says_why_not(source, serve, tmp_path):
    programs, daemon = new_environment(tmp_path / "venv"), serve()
    check(programs / "pip", "install", "--quiet", "--no-deps", source)
    run([programs / "python", "-c", TRAINER], daemon.env, cwd=tmp_path)
    assert daemon.scrape()("run_trained_tokens") == 5
    (line,) = run([programs / "perfd", "serve"], cwd=tmp_path).stderr.splitlines()
    assert "install perfd without --no-deps" in line
    doctor = run([programs / "perfd", "doctor"], daemon.env, cwd=tmp_path)
    assert (doctor.returncode, "accepts reports from this machine" in doctor.stdout) == (0, True)
