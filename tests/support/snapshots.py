"""Snapshots as a trainer in another language would write them, with round figures."""

import itertools
import json

from tests.support.processes import H100, request

H100_PEAK = 989.4e12
# Each with the way that it has to be shown.
ODD_NAMES = {
    "<script>document.title='run'</script>": "<script>document.title='run'</script>",
    "<img src=x onerror=alert(1)> [bold]x": "<img src=x onerror=alert(1)> [bold]x",
    "\"double\" and 'single' :smile:": "\"double\" and 'single' :smile:",
    "大規模言語モデル-사전학습": "大規模言語モデル-사전학습",
    "\x1b[31mred\x1b]0;title\x07": r"\x1b[31mred\x1b]0;title\x07",
    "right\u202etfel": r"right\u202etfel",
    "__proto__": "__proto__",
}

_ids = itertools.count()


def snapshot(run, steps, *, rank=0, world=1, mfu=0.4, **fields):
    """After a warm-up step, `steps` more of one second and 4,096 tokens each."""

    def work(steps):
        return {"tokens": 4096 * steps, "flops": mfu * H100_PEAK * steps}

    def timed(steps):
        return {**work(steps), "seconds": steps, "steps": steps}

    return {
        "run": run,
        "client_id": f"client-{next(_ids)}",
        "sequence": steps,
        "rank": rank,
        "world_size": world,
        "scope": "rank",
        "host": f"node{rank // 8}",
        "device_name": H100,
        "age_seconds": steps + 1,
        "interval_seconds": 600,
        "step": steps + 1,
        "seconds_since_report": 0,
        "total": work(steps + 1),
        "timed": timed(steps),
        "last_step": {"start": timed(steps - 1), "end": timed(steps)},
        "spent": {"startup": 1, "step": steps},
        **fields,
    }


def with_phases(run, steps, name="generation", **fields):
    """A step has 0.3 s in the phase `name`, 0.5 s in its passes and 0.2 s in the optimizer."""
    shares = {name: 0.3, "forward": 0.2, "backward": 0.3, "optimizer": 0.2}
    seconds = {phase: share * steps for phase, share in shares.items()}
    phases = {"seconds": seconds, "outside_update_seconds": seconds[name]}
    return snapshot(run, steps, phases=phases, **fields)


def crashed(run, text):
    """A rank has failed. Its file, its function and its exception's message are all `text`."""
    traceback = {"frames": [{"file": text, "line": 7, "function": text}]}
    failure = {"exception": "ValueError", "message": text, "traceback": traceback}
    return snapshot(run, 10, status="failed", failure=failure)


def post(address, body, path="/api/v1/snapshots"):
    headers = {"Content-Type": "application/json"}
    status, text, _ = request(address, path, json.dumps(body), headers)
    assert status == 200, text


def post_cancelled_run(address):
    post(address, snapshot("job", 10, tag="t"))
    post(address, {"tag": "t", "exit_code": 143, "seconds_since_cancel": 0}, "/api/v1/endings")


def flat(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flat(item, f"{path}/{key}").items()}
    return {path: value}
