"""Builds the image with docker or podman. The Makefile lists the variables."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, run, wait_for

IMAGE = "localhost/perfd-test"
LOCKED_DOWN = ("--read-only", "--cap-drop=all", "--security-opt=no-new-privileges", "--memory=256m")


def words(variable):
    return shlex.split(os.environ.get(variable, ""))


def why_unusable(engine, timeout):
    """None if the engine answers. A client may be installed where no engine runs."""
    if not shutil.which(engine):
        return f"{engine} is not installed"
    try:
        result = run([engine, "info"], timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"`{engine} info` did not answer within {timeout} s"
    if result.returncode:
        return f"`{engine} info` failed: {(result.stderr or result.stdout).strip()}"
    return None


def choose_engine(timeout=30):
    """The command in ENGINE, or else the first of docker and podman that answers."""
    if command := words("ENGINE"):
        return command
    lines = ["No container engine answers. Start one, or set ENGINE to its command."]
    for engine in ("docker", "podman"):
        if not (reason := why_unusable(engine, timeout)):
            return [engine]
        lines.append(f"- {reason}")
    pytest.fail("\n".join(lines), pytrace=False)


class Engine:
    def __init__(self):
        self.command = choose_engine()
        self.base = (
            os.environ.get("BASE")
            or re.search(r"^ARG BASE=(\S+)", (ROOT / "Dockerfile").read_text(), re.M)[1]
        )
        self.is_podman = "podman" in self("--version").stdout
        self.containers = []

    def __call__(self, *arguments):
        result = run([*self.command, *map(str, arguments)])
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def inspect(self, name):
        return json.loads(self("inspect", name).stdout)[0]

    def build(self):
        # Podman's own format has no health check.
        flags = ["--format=docker"] * self.is_podman + words("BUILD_FLAGS")
        build = ["build", *flags, f"--build-arg=BASE={self.base}", "-t", IMAGE, ROOT]
        subprocess.run([*self.command, *build], check=True)

    def run(self, *flags, arguments=()):
        return self("run", "--rm", *words("RUN_FLAGS"), *LOCKED_DOWN, *flags, IMAGE, *arguments)

    def start(self, *flags, arguments=()):
        """A container's name, once the daemon in it listens."""
        name = f"perfd-test-{os.urandom(4).hex()}"
        self.containers.append(name)
        self(
            "run",
            "-d",
            "--name",
            name,
            *words("RUN_FLAGS"),
            *LOCKED_DOWN,
            *flags,
            IMAGE,
            *arguments,
        )
        wait_for(lambda: " http://" in self("logs", name).stderr)
        return name

    def is_healthy(self, name):
        if self.is_podman:
            check = ["healthcheck", "run", name]
        else:
            check = ["exec", name, *self.inspect(name)["Config"]["Healthcheck"]["Test"][1:]]
        return run([*self.command, *check]).returncode == 0


@pytest.fixture(scope="session")
def built():
    engine = Engine()
    engine.build()
    return engine


@pytest.fixture
def engine(built):
    yield built
    while built.containers:
        built("rm", "--force", built.containers.pop())
