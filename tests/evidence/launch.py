"""python launch.py JOBS

Runs many jobs of job.py side by side, as this rank. Each is forked, to save the imports.
JOBS is JSON: a run's name, a fault, a world size, a port and each rank's daemon, for each.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401

rank = int(os.environ["RANK"])
for name, fault, world_size, port, urls in json.loads(sys.argv[1]):
    if rank < world_size and os.fork() == 0:
        os.environ.update(
            PERFD_RUN=name,
            PERFD_URL=urls[rank],
            WORLD_SIZE=str(world_size),
            LOCAL_WORLD_SIZE=str(urls.count(urls[rank])),
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="False",
        )
        sys.argv = ["job.py", fault, "1"]
        runpy.run_path(str(Path(__file__).with_name("job.py")), run_name="__main__")
time.sleep(3600)
