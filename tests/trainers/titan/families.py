"""Prints JSON with FLOPs per token for each of torchtitan's models: its own figure, and perfd's.

Each model is built on the meta device.
"""

import importlib
import json
import sys
from unittest import mock

import torch

import perfd.flops
from tests.trainers.titan import cuda_stand_ins
from tests.trainers.titan.recipes import VERSION

SHORT, LONG = 64, 2048  # within each window, and beyond it
HUGE = (1 << 20, 1 << 21)
KERNELS = (
    "fla.modules.conv.triton.ops",
    "fla.modules.conv.causal_conv1d",
    "fla.ops.gated_delta_rule",
    "fla.ops.gated_delta_rule.chunk",
    "fla.ops.gated_delta_rule.fused_recurrent",
)
FAMILIES = {
    "0.2": "llama3 llama4 qwen3 deepseek_v3 gpt_oss",
    "0.3": "llama3 qwen3 qwen3_5 deepseek_v3 kimi_k2_7 gpt_oss muse_glimmer",
    "0.4": "llama3 qwen3 qwen3_5 qwen3_6 qwen3_8 deepseek_v3 kimi_k2_7 gpt_oss muse_glimmer "
    "deepseek_v4 kimi_k3 muse_spark",
}


def flavors_of(module, **options):
    """Return a function for each flavor, which gives its config."""
    if VERSION == "0.2":
        return {name: lambda a=a: a for name, a in module.get_train_spec().model_args.items()}
    if VERSION == "0.3":
        tables = (each for name, each in vars(module).items() if name.endswith("_configs"))
        table = next(each for each in tables if isinstance(each, dict))
        return {
            name: lambda name=name: module.model_registry(name, **options).model for name in table
        }
    flavors = importlib.import_module(f"{module.__name__}.flavors")
    parallelism = importlib.import_module("torchtitan.config.parallelism").ParallelismConfig()
    return {
        name: lambda name=name: flavors.build_model_config(name, parallelism=parallelism, **options)
        for name in flavors.MODEL_FLAVORS
    }


def compare(module, config):
    try:
        full, causal = (perfd.flops.from_config(config, each) for each in ("full", "causal"))
    except perfd.flops.ConfigError as error:
        return {"refused": str(error)}
    if VERSION == "0.2":  # the trainer sets these two
        config.max_seq_len, config.moe_impl = LONG, "standard"
    with torch.device("meta"):
        model = module.get_train_spec().model_cls(config) if VERSION == "0.2" else config.build()
    theirs = [config.get_nparams_and_flops(model, length)[1] for length in (SHORT, LONG)]
    ours = [full.per_token(length) for length in (SHORT, LONG)]
    # Far beyond a window, only the layers without one cost more for a longer document.
    their_growth = [config.get_nparams_and_flops(model, length)[1] for length in HUGE]
    our_growth = [2 * causal.per_token(length) for length in HUGE]
    is_tied = getattr(config, "enable_weight_tying", False)
    return {
        "theirs": theirs,
        "ours": ours,
        "window": causal.window,
        "growth": [later - earlier for earlier, later in (their_growth, our_growth)],
        "tied_head": 6 * config.dim * config.vocab_size * is_tied,
    }


def main():
    cuda_stand_ins.install()
    if VERSION == "0.3":  # Qwen 3.5 imports its GPU kernels, which building a model does not use
        sys.modules.update(dict.fromkeys(KERNELS, mock.MagicMock()))
    results = {}
    for family in FAMILIES[VERSION].split():
        module = importlib.import_module(f"torchtitan.models.{family}")
        for flavor, config_of in flavors_of(module).items():
            results[f"{family} {flavor}"] = compare(module, config_of())
        if family == "deepseek_v3" and VERSION != "0.2":
            config = flavors_of(module, num_mtp_layers=1)["debugmodel"]()
            results["deepseek_v3 with MTP"] = compare(module, config)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
