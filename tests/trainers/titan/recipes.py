"""The test's jobs, as each version of torchtitan takes them. JOB has their options as JSON."""

import importlib.metadata
import json
import os
import types

VERSION = importlib.metadata.version("torchtitan")[:3]
LENGTH, ROWS = 64, 4
DEFAULTS = {
    "steps": 6,
    "dtype": "float32",  # bfloat16 is slow on most CPUs
    "tensor": 1,
    "pipeline": 1,
    "accumulation": 1,
    "chat": False,  # padded conversations, in place of packed text
    "documents": True,  # whether the mask has them. Only 0.2 can do without
    "recompute": False,
    "validate": False,
    "save": None,  # "disabled" or "async", as torchtitan names its modes
    "weights_from": None,
    "lora": False,
    "frozen_layers": 0,
    "fail_at": None,
    "count_matmuls": False,
    "slow_stages": False,
    "own_reports": False,
}
JOB = types.SimpleNamespace(**DEFAULTS | json.loads(os.environ.get("JOB", "{}")))
REPLICAS = int(os.environ.get("WORLD_SIZE", "1")) // JOB.tensor // JOB.pipeline


def arguments():
    if VERSION != "0.2":
        return ["--module", __name__, "--config", "since_0_4" if VERSION == "0.4" else "in_0_3"]
    flavor = "debugmodel_flex_attn" if JOB.documents else "debugmodel"
    text = f"""
        --model.name llama3 --model.flavor {flavor} --model.hf_assets_path words
        --training.dataset c4_test --training.dataset_path data --training.steps {JOB.steps}
        --training.seq_len {LENGTH} --training.local_batch_size {ROWS} --metrics.log_freq 1
        --training.global_batch_size {ROWS * REPLICAS * JOB.accumulation}
        --training.mixed_precision_param {JOB.dtype}
        --parallelism.tensor_parallel_degree {JOB.tensor}
        --parallelism.pipeline_parallel_degree {JOB.pipeline}
        --activation_checkpoint.mode {"full" if JOB.recompute else "none"}
        --{"training" if importlib.metadata.version("torchtitan") == "0.2.0" else "debug"}.seed 0
    """
    if JOB.validate:
        text += """ --validation.enable --validation.freq 3 --validation.steps 1
            --validation.dataset c4_test --validation.dataset_path data
            --validation.seq_len 64 --validation.local_batch_size 4"""
    if JOB.save:
        text += f""" --checkpoint.enable --checkpoint.interval 2 --checkpoint.keep_latest_k 2
            --checkpoint.async_mode {JOB.save} --checkpoint.no-last-save-model-only"""
    return text.split()


def messages_of(row):
    return [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]


def _common(config, checkpoints):
    config.hf_assets_path, config.debug.seed = "words", 0
    config.training.steps, config.training.mixed_precision_param = JOB.steps, JOB.dtype
    config.training.disable_cuda_graphs = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    config.parallelism.tensor_parallel_degree = JOB.tensor
    config.parallelism.pipeline_parallel_degree = JOB.pipeline
    config.parallelism.pipeline_parallel_schedule = "1F1B"
    if JOB.save:
        checkpoints.interval, checkpoints.keep_latest_k = 2, 2
        checkpoints.async_mode, checkpoints.last_save_model_only = JOB.save, False
        checkpoints.initial_load_path = JOB.weights_from
    return config


def in_0_3():
    from torchtitan.components.lora import LoRAConverter
    from torchtitan.distributed.activation_checkpoint import FullAC
    from torchtitan.hf_datasets.text_datasets import ChatDataLoader, HuggingFaceTextDataLoader
    from torchtitan.models.llama3 import config_registry, model_registry

    config = config_registry.llama3_debugmodel()
    if JOB.lora:
        config.model_spec = model_registry("debugmodel", converters=[LoRAConverter.Config()])
    config.training.seq_len, config.training.local_batch_size = LENGTH, ROWS
    config.training.global_batch_size = ROWS * REPLICAS * JOB.accumulation
    config.dataloader = text = HuggingFaceTextDataLoader.Config(
        dataset="c4_test", dataset_path="data"
    )
    if JOB.chat:
        config.dataloader = ChatDataLoader.Config(
            dataset_path="data",
            load_dataset_kwargs={"split": "train"},
            sample_processor=messages_of,
        )
    config.activation_checkpoint = FullAC.Config() if JOB.recompute else None
    validator = config.validator
    validator.enable, validator.freq, validator.steps = JOB.validate, 3, 1
    validator.dataloader = text
    config.checkpoint.enable = bool(JOB.save)
    return _common(config, config.checkpoint)


def since_0_4():
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data import loader, packing, sources, text_datasets
    from torchtitan.components.data.dataset import SingleDatasetConfig
    from torchtitan.components.validator import Validator
    from torchtitan.distributed.activation_remat import FullActivationRematConfig
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    def loader_of(processor, pack):
        source = sources.IndexedJsonlSource.Config(patterns=("data/train.jsonl",))
        dataset = pack(dataset=SingleDatasetConfig(source=source, processor=processor))
        return loader.GrainDataLoader.Config(dataset=dataset, shuffle=False)

    config = llama3_debugmodel(LENGTH, attn_backend="flex")
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        config.model.local_compile_regions = []
    config.training.num_tokens_per_microbatch_per_dp_rank = ROWS * LENGTH
    config.training.num_tokens_per_train_step = ROWS * LENGTH * REPLICAS * JOB.accumulation
    config.dataloader = text = loader_of(
        text_datasets.TextProcessor.Config(), packing.ConcatThenSplitPackingConfig
    )
    if JOB.chat:
        chat = text_datasets.ChatProcessor.Config(messages_fn=messages_of)
        config.dataloader = loader_of(chat, packing.FirstFitPackingConfig)
    config.activation_remat = FullActivationRematConfig() if JOB.recompute else None
    config.validator = Validator.Config(freq=3, steps=1, dataloader=text) if JOB.validate else None
    config.checkpointer = CheckpointManager.Config() if JOB.save else None
    return _common(config, config.checkpointer)
