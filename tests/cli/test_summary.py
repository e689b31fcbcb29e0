"""What the summary of `perfd run` says about the time that a run has lost."""

import json

from tests.support.processes import PERFD, environment, run
from tests.support.snapshots import with_phases

SEND = """
import json, os, sys, urllib.request
body = json.dumps(json.loads(sys.argv[1]) | {"tag": os.environ["PERFD_TAG"]}).encode()
url, headers = os.environ["PERFD_URL"] + "/api/v1/snapshots", {"Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(url, body, headers))
"""


def test_the_largest_losses_come_first_each_with_the_mfu_without_it(daemon):
    sent = json.dumps(with_phases("job", 10, "\x1b[31mrollout", status="finished"))
    result = run([*PERFD, "run", "--", "python", "-c", SEND, sent], env=environment(**daemon.env))
    rows = [line.split(None, 1) for line in result.stderr.splitlines() if line.startswith("  ")]
    name = r"\x1b[31mrollout"
    assert dict(rows)["MFU"] == "40%; 57.1% in the updates alone"
    assert dict(rows)["unused"] == f"{name} 30.0%, optimizer 20.0%, kernels 10.0%"
    assert [text.partition(". ")[0] for row, text in rows if row == "loss"] == [
        f"{name}, 30% of the time; without it, MFU would be 57.1%",
        "optimizer, 20% of the time; without it, MFU would be 50%",
    ]
    assert "AdamW(fused=True)" in result.stderr
