"""Trains a tiny GPT with megatron-core alone: its schedules, a torch optimizer and no timers."""

from tests.trainers.megatron import on_a_cpu

# isort: split
import argparse
import os
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from tests.trainers.megatron import parts

NUMBERS = {
    "pipeline-model-parallel-size": 1,
    "tensor-model-parallel-size": 1,
    "virtual-pipeline-model-parallel-size": None,
    "seq-length": 32,
    "micro-batch-size": 1,
    "micro-batches": 4,
    "train-iters": 6,
    "eval-interval": 3,
}


def parse():
    parser = parts.add_options(argparse.ArgumentParser(description=__doc__))
    for name, default in NUMBERS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--save", type=Path, help="a folder for the weights, after the last step")
    parser.add_argument("--load", type=Path)
    return parser.parse_args()


def build(args):
    """Gives this rank's chunks of the model."""
    degrees = {name: size for name, size in vars(args).items() if name.endswith("parallel_size")}
    parallel_state.initialize_model_parallel(**degrees)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    virtual = args.virtual_pipeline_model_parallel_size
    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        attention_dropout=0,
        hidden_dropout=0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        # Two interleaved stages have the same neighbour on both sides. Batched sends mix them up.
        batch_p2p_comm=not virtual,
        overlap_p2p_comm=bool(virtual),
        **degrees,
    )
    layer = get_gpt_layer_local_spec()
    if args.packed:
        layer.submodules.self_attention.submodules.core_attention = parts.Attention
    chunks = []
    for chunk in range(virtual) if virtual else [None]:
        place = {"ignore_virtual": False, "vp_stage": chunk}
        model = GPTModel(
            config,
            layer,
            vocab_size=parts.VOCABULARY,
            max_sequence_length=args.seq_length,
            position_embedding_type="rope",
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            vp_stage=chunk,
        )
        chunks.append(
            DistributedDataParallel(config, DistributedDataParallelConfig(), model.cuda())
        )
    return chunks


def batches(args):
    rows = parts.Rows(10**6, args.seq_length, args.packed)
    ranks = parallel_state.get_data_parallel_world_size()
    mine = range(parallel_state.get_data_parallel_rank(), len(rows), ranks)
    return iter(torch.utils.data.DataLoader(rows, args.micro_batch_size, sampler=mine))


def weights(chunks):
    return {f"chunk{n}": chunk.module.sharded_state_dict() for n, chunk in enumerate(chunks)}


def main():
    args, record = parse(), parts.Record()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("gloo" if on_a_cpu.NEEDED else "nccl")
    chunks = build(args)
    parts.slow_down(chunks, args)
    if args.load:
        saved = dist_checkpointing.load(weights(chunks), str(args.load))
        for n, chunk in enumerate(chunks):
            chunk.module.load_state_dict(saved[f"chunk{n}"])
    model = torch.nn.ModuleList(chunks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    training, validation = ([batches(args) for _ in chunks] for _ in range(2))

    def forward_step(iterator, chunk):
        return parts.forward(record, next(iterator), chunk, args.packed, chunk is chunks[0])

    def run(iterators, forward_only):
        model.train(not forward_only)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iterators,
            model=chunks,
            num_microbatches=args.micro_batches,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=forward_only,
        )

    for step in range(1, args.train_iters + 1):
        record.begin()
        for chunk in chunks:
            chunk.zero_grad_buffer()
        run(training, forward_only=False)
        for weight in model.parameters():
            weight.grad = weight.main_grad  # Megatron's wrapper collects the gradients here.
        optimizer.step()
        optimizer.zero_grad()
        record.end()
        if step % args.eval_interval == 0:
            with torch.no_grad():
                run(validation, forward_only=True)

    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(weights(chunks), str(args.save))
    record.write()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
