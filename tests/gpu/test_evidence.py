"""Hangs and crashes under NCCL, where the host runs ahead and autograd has a thread of its own."""

import json

import pytest
import torch

from tests.evidence.places import HANGS, JOB, line
from tests.evidence.watching import causes, is_explained, started
from tests.support.processes import PERFD, run, torchrun, wait_for

RANKS = 4 if torch.cuda.device_count() >= 4 else 2
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")


@pytest.fixture
def hang(serve, tmp_path):
    def hang(fault, ranks=RANKS):
        daemon = serve("--stall-after", 10)
        command = [
            *PERFD,
            "run",
            "--",
            *torchrun(JOB, fault, min(ranks - 1, 1), "nccl", ranks=ranks),
        ]
        with started(command, tmp_path / "log", daemon.env):
            return wait_for(lambda: next(filter(is_explained, daemon.runs().values()), None), 240)

    return hang


def crash(tmp_path, fault, ranks):
    command = torchrun(JOB, fault, min(ranks - 1, 1), "nccl", ranks=ranks)
    run([*PERFD, "run", "--summary", tmp_path / "summary.json", "--", *command], timeout=300)
    return json.loads((tmp_path / "summary.json").read_text())["runs"][0]


def test_a_hang_in_the_backward_pass_is_on_autograds_thread(hang):
    (group,) = hang("backward", ranks=1)["evidence"]["stacks"]
    assert [each["thread"] for each in group["threads"]] == ["MainThread", "native"]
    assert group["title"].endswith(f"is in `backward`, {line('backward')}")


def test_an_out_of_memory_error_has_the_allocators_figures(tmp_path):
    evidence = crash(tmp_path, "memory", ranks=1)["evidence"]
    assert f"{line('memory')}, with OutOfMemoryError" in evidence["message"]
    assert 0 < evidence["memory_bytes"]["allocated"] <= evidence["memory_bytes"]["reserved"]


@needs_two
@pytest.mark.parametrize("fault", HANGS)
def test_a_hang_names_the_rank_and_its_function(hang, fault):
    view = hang(fault)
    assert causes(view) == [("hung_rank", 1)]
    told = f"has not entered it, and is in `{HANGS[fault]}`, {line(fault)}"
    assert told in view["evidence"]["message"]


@needs_two
@pytest.mark.parametrize("fault", ["barrier", "skip"])
def test_a_mismatch_shows_both_sides(hang, fault):
    """NCCL's barrier is an all-reduce, so it may pair up with one. The hang then comes later."""
    evidence = hang(fault)["evidence"]
    assert evidence["message"].startswith("Mismatch: ")
    assert [1] in [group["ranks"] for group in evidence["stacks"]]


@needs_two
@pytest.mark.parametrize("fault", ["exception", "kill"])
def test_the_first_rank_of_a_crash_is_named(tmp_path, fault):
    assert causes(crash(tmp_path, fault, RANKS)) == [("failed_rank", 1)]
