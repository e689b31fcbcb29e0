"""python with_grpo.py MODEL ROLLOUT_SECONDS   Writes its own clock's times to clock.json.

GRPO with a reference model. One rollout in the middle takes ROLLOUT_SECONDS longer.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import datasets
import transformers
import trl

STEPS = 12
folder, rollout_seconds = sys.argv[1], float(sys.argv[2])
seconds, ends = Counter(), []


def timed(name, function):
    def call(*args, **kwargs):
        began_at = time.perf_counter()
        time.sleep(rollout_seconds * (name == "generation" and len(ends) == STEPS - 3))
        result = function(*args, **kwargs)
        seconds[name] += (time.perf_counter() - began_at) * bool(ends)  # after the first step
        return result

    return call


def reward(completions, **_):
    time.sleep(0.05)
    return [float(len(each)) for each in completions]


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


arguments = trl.GRPOConfig(
    "out",
    use_cpu=True,
    bf16=False,
    max_steps=STEPS,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=64,
    beta=0.1,
    save_strategy="no",
    report_to=[],
)
prompts = datasets.Dataset.from_dict({"prompt": ["Why?"] * 99})
trainer = trl.GRPOTrainer(folder, timed("reward", reward), arguments, prompts, callbacks=[Clock()])
trainer.model.generate = timed("generation", trainer.model.generate)
trainer.ref_model.forward = timed("reference", trainer.ref_model.forward)
trainer.train()
shares = {name: part / (ends[-1] - ends[0]) for name, part in seconds.items()}
Path("clock.json").write_text(json.dumps(shares))
