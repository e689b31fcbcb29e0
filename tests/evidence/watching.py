"""Starts a real job, and tells when its hang or crash is explained."""

import contextlib
import subprocess

from tests.support.processes import environment

KINDS = ("hung_rank", "failed_rank")


@contextlib.contextmanager
def started(command, log, env):
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment(env), stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def causes(view):
    return [(each["kind"], each["rank"]) for each in view["findings"] if each["kind"] in KINDS]


def is_explained(view):
    if view["state"] == "failed":
        return not view["local_devices"] or "died" in view["evidence"]["message"]
    return view["stall"] and view["evidence"] and not view["stall"]["collecting"]
