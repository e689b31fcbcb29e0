"""python -m tests.sweep [MODEL_TYPE...]

Trains a tiny model of each type in transformers in a plain loop, and compares perfd's FLOPs with
torch's count. The status is 1 if any figure is wrong, or if fewer than 90% of the types get one.

Each model trains for six steps, on two lengths of text, with attention="full" and no dropped
layers. A figure may be 2% off. For torch's count, experts run one by one, the gradients of grouped
convolutions are corrected, and linear attention runs in the form that perfd counts.

In transformers 5.27.1, these types train: 194 of 204 causal LMs, 35 of 38 seq2seq models, and 37
of 42 image classifiers. Only causal LMs have a formula. The other types need another library or
other inputs, or the sweep finds no valid config under 150 million weights.
"""

import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.utils import flop_counter

import perfd.client
from perfd.integrations._torch import watching
from perfd.integrations.torch import attach
from tests.loops.reference import torchs_count
from tests.support.conventions import by_convention
from tests.support.processes import Served
from tests.sweep.tiny import KINDS, configs_for, model_for, train

STEPS, TOLERANCE, SECONDS = 6, 0.02, 300
MOST_BYTES = 8 << 30  # a config that does not shrink must not take all of the memory


def convolution_backward(gradient, inputs, weight, *rest, out_shape):
    """Each gradient costs as much as the forward pass. torch's own formula leaves out `groups`."""
    return flop_counter.conv_flop_count(inputs, weight, gradient, rest[4]) * sum(rest[7][:2])


def reference(kind, make_config, *, is_formula):
    """torch's counter reads 0 for fused experts. A formula follows perfd's conventions."""
    model = model_for(kind, make_config(), experts_implementation="eager")
    formula = flop_counter.shape_wrapper(convolution_backward)
    with (
        mock.patch.dict(flop_counter.flop_registry, {torch.ops.aten.convolution_backward: formula}),
        by_convention(model if is_formula else torch.nn.Module()),
    ):
        return torchs_count(lambda: train(kind, model, STEPS))


def check(kind, model_type, daemon):
    """Return the verdict and its details."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    errors = []
    for make_config in configs_for(kind, model_type):
        try:
            train(kind, model_for(kind, make_config()), 3)
            break
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}".strip().replace("\n", " ")[:150])
    else:
        return "does not train", errors[0]
    name = f"{kind}-{model_type}"
    attach(run=name, attention="full")
    train(kind, model_for(kind, make_config()), STEPS)
    perfd.client.finish()
    view = daemon.runs()[name]
    if view["trained_flops"] is None:
        return "no figure", view["overall"]["absent"].get("mfu_ratio")
    watching.loop.end()
    expected = reference(kind, make_config, is_formula=view["flops_source"] == "formula")
    error = view["trained_flops"] / expected - 1
    return view["flops_source"] if abs(error) <= TOLERANCE else "wrong", f"{error:+.2%}"


def in_a_process(*arguments):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(check(*arguments)))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else ("failed", "it took too long")
    except EOFError:
        return "failed", "its process has ended"
    finally:
        process.kill()
        process.join()


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    importlib.import_module("transformers.models.llama.modeling_llama")  # once, before the forks
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        daemon = Served(Path(folder, "daemon.log")).wait_until_listening()
        os.environ.update(daemon.env, PERFD_PEAK_TFLOPS="1", HF_HUB_OFFLINE="1")
        try:
            for kind, types in KINDS.items():
                for model_type in (each for each in types if each in wanted or not wanted):
                    verdict, details = in_a_process(kind, model_type, daemon)
                    tally[kind, verdict] += 1
                    print(f"{kind:20} {model_type:28} {verdict:15} {details}", flush=True)
        finally:
            daemon.kill()
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    totals = Counter()
    for (kind, verdict), number in sorted(tally.items()):
        print(f"{kind:20} {verdict:15} {number:4}")
        totals[verdict] += number
    right = totals["formula"] + totals["counted"]
    return bool(totals["wrong"] or totals["failed"] or right < 0.9 * (right + totals["no figure"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
