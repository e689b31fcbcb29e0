"""python -m tests.loops.launch FOLDER JOBS

Runs one script after the other as this rank. Each gets a forked process, to save the imports.
JOBS is JSON: a name, a port, a script with its arguments, and variables, for each.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path


def run(folder, port, command, variables):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ.update(variables, MASTER_PORT=str(port), PERFD_RUN=folder.name)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    sys.argv = command.split()
    runpy.run_module(f"tests.loops.scripts.{sys.argv[0]}", run_name="__main__")


if __name__ == "__main__":
    for each in ("torch._dynamo", "accelerate", "transformers.modeling_utils"):
        importlib.import_module(each)
    for name, *job in json.loads(sys.argv[2]):
        process = multiprocessing.get_context("fork").Process(
            target=run, args=(Path(sys.argv[1], name), *job)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name} has failed")
