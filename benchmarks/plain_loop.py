"""What the probe adds to a plain PyTorch loop, beside trainmeter on the same loop.

Each round starts one script three times: alone, under `perfd run`, and under trainmeter.

A figure is the fastest block of 512 steps in five rounds. It includes the client's work.

docs/performance.md has the machine and the figures for batches from a list. From a DataLoader, the
loop takes 176 µs. perfd adds 206 µs, which misses the target, and trainmeter adds 14 µs.
In 300 steps of a T5, perfd charges about 2.5 s to its budget for measuring.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from benchmarks.targets import main, note, target

ROUNDS = 5
PROGRAMS = Path(sys.executable).parent
# A small model, so that a few microseconds show. It prints its fastest block of steps.
# A block is long enough to include the client's work of adding up its events.
SCRIPT = """
    import json, time, torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    ids = torch.randint(64, (4, 8))

    def block(batches):
        began_at = time.perf_counter()
        for batch in batches:
            nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - began_at) / len(batches)

    sources = [ids] * 512, torch.utils.data.DataLoader([ids] * 512, batch_size=None)
    print("RESULT", json.dumps([min(block(each) for _ in range(12)) for each in sources]))
"""
# The same steps twice, with a new length each time. Only the second pass is counted.
VARYING = """
    import json, random, time, torch, transformers
    import perfd.integrations.torch
    from perfd.integrations._torch import meter, watching

    torch.set_num_threads(1)
    config = transformers.T5Config(d_model=64, d_ff=128, d_kv=16, num_heads=4, vocab_size=100)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def seconds(source, target):
        ids, labels = (torch.ones(4, n, dtype=torch.long) for n in (source, target))
        began_at = time.perf_counter()
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        return time.perf_counter() - began_at

    random.seed(0)
    lengths = [(random.randint(8, 64), random.randint(4, 32)) for _ in range(300)]
    alone = [seconds(*each) for each in lengths]
    perfd.integrations.torch.attach()
    the_meter, added = watching.loop.probe.meter, []
    for each, without in zip(lengths, alone):
        before, took = the_meter.measurements, seconds(*each)
        if the_meter.measurements > before:
            added.append(took - without)
    print("RESULT", json.dumps([len(added), sum(added), the_meter.budget.spent_seconds]))
"""


def result_of(code, *command):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        Path(folder, "train.py").write_text(textwrap.dedent(code))
        url = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        env = {**os.environ, "PERFD_URL": url, "PERFD_PEAK_TFLOPS": "1"}
        output = subprocess.run(
            [*command, "train.py"], cwd=folder, env=env, capture_output=True, text=True, check=True
        ).stdout
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])


def step():
    """The time that is added to each step, in µs"""
    commands = {
        "alone": [sys.executable],
        "perfd": [PROGRAMS / "perfd", "run", "--", sys.executable],
        "trainmeter": [PROGRAMS / "tm", "--no-web"],
    }
    rounds = [{n: result_of(SCRIPT, *each) for n, each in commands.items()} for _ in range(ROUNDS)]
    for n, source in enumerate(("a list", "a DataLoader")):
        alone, perfd, other = (1e6 * min(each[name][n] for each in rounds) for name in commands)
        note(f"The loop alone, over {source}", alone)
        target("  Added by perfd", perfd - alone, below=100)
        note("  Added by trainmeter", other - alone)
        note("  perfd's step over the loop's", perfd / alone)
        note("  trainmeter's step over the loop's", other / alone)


def varying():
    """Measuring a T5 whose source and target have new lengths in each of 300 steps"""
    steps, seconds, charged = result_of(VARYING, sys.executable)
    note("Steps that were measured", steps)
    note("Seconds that this added", seconds)
    target("Those seconds over the ones charged to the 1% budget", seconds / charged, below=1)


if __name__ == "__main__":
    main(step, varying)
