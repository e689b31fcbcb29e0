"""Which container engine `make test-image` uses, on a PATH that has only stand-ins."""

import shutil

import pytest

from tests.image.conftest import choose_engine

WORKS = "exit 0"
STOPPED = 'test "$1" = info || exit 0; echo Client:; echo Cannot connect to the daemon >&2; exit 1'
HANGS = f"exec {shutil.which('sleep')} 60"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ENGINE", raising=False)

    def write(**programs):
        for name, code in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
            (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("programs", "chosen"),
    [
        ({"docker": WORKS, "podman": WORKS}, "docker"),
        ({"docker": STOPPED, "podman": WORKS}, "podman"),
        ({"podman": WORKS}, "podman"),
    ],
)
def test_the_first_engine_that_answers_is_chosen(install, programs, chosen):
    install(**programs)
    assert choose_engine() == [chosen]


def test_if_none_answers_the_failure_gives_the_reason_for_each(install):
    install(docker=STOPPED)
    with pytest.raises(pytest.fail.Exception) as failure:
        choose_engine()
    assert "`docker info` failed: Cannot connect to the daemon" in str(failure.value)
    assert "podman is not installed" in str(failure.value)
    assert "set ENGINE" in str(failure.value)


def test_an_engine_that_hangs_does_not_count(install):
    install(docker=HANGS)
    with pytest.raises(pytest.fail.Exception, match="`docker info` did not answer"):
        choose_engine(timeout=0.1)


def test_the_variable_overrides_the_choice(install, monkeypatch):
    install(docker=WORKS)
    monkeypatch.setenv("ENGINE", "podman --root '/my images'")
    assert choose_engine() == ["podman", "--root", "/my images"]
