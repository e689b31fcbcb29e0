"""Trains a tiny GPT with Megatron-LM's `pretrain`. Takes Megatron's own arguments."""

from tests.trainers.megatron import on_a_cpu

# isort: split
import sys
from itertools import accumulate

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.core.models import backends
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.utils import get_attr_wrapped_model
from megatron.training import get_args, get_train_state, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_run_config
from megatron.training.training import update_seqlen_stats_from_cu_seqlens

from tests.trainers.megatron import parts

# The command line comes after these, so it can give other values.
TINY = f"""
    --num-layers 4 --hidden-size 64 --num-attention-heads 4
    --seq-length 32 --max-position-embeddings 1024 --position-embedding-type rope
    --tokenizer-type NullTokenizer --vocab-size {parts.VOCABULARY}
    --micro-batch-size 1 --global-batch-size 4 --train-iters 6 --lr 0.003
    --attention-dropout 0 --hidden-dropout 0
    --eval-iters 1 --eval-interval 3 --log-interval 1 --num-workers 0
"""
# These features need Transformer Engine or Apex.
LOCAL = """
    --transformer-impl local --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""
GLOO = "--distributed-backend gloo --use-cpu-initialization"

record = parts.Record()


class Recorder(Callback):
    def on_train_start(self, context):
        parts.slow_down(context.model, get_args())

    def on_train_step_start(self, context):
        record.begin()

    def on_train_step_end(self, context):
        record.end()


def datasets(counts, vp_stage=None):
    args = get_args()
    return [parts.Rows(count, args.seq_length, args.packed) for count in counts]


datasets.is_distributed = True  # Every tensor-parallel rank builds them.


def forward_step(batches, model):
    batch, packed = next(batches), get_args().packed
    first_chunk = not get_attr_wrapped_model(model, "vp_stage")
    if packed and first_chunk and model.training:
        # Megatron's count of FLOPs learns the real lengths from the script.
        ends = accumulate(batch["lengths"].flatten().tolist())
        update_seqlen_stats_from_cu_seqlens(torch.tensor([0, *ends], device="cuda"))
    return parts.forward(record, batch, model, packed, first_chunk)


def fill_the_gaps(args):
    """What the plain wheel needs without Transformer Engine, also on a GPU."""
    # Megatron runs `make` at the start. The wheel has the built library, and no Makefile.
    dataset_utils.compile_helpers = lambda: None
    # The local attention takes neither packed rows nor the head sizes of MLA.
    if args.packed or args.multi_latent_attention:
        backends.DotProductAttention = parts.Attention
    # MLA and MTP call `isinstance` with classes that only Transformer Engine provides.
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


def main():
    sys.argv[1:1] = f"{TINY} {LOCAL} {GLOO if on_a_cpu.NEEDED else ''}".split()
    args = parse_and_validate_args(parts.add_options)
    fill_the_gaps(args)
    config = pretrain_cfg_container_from_args(args)
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=[Recorder()])
    state = get_train_state()
    before = state.resume_num_floating_point_operations
    record.write(
        first_step=state.resume_iteration,
        flops=state.num_floating_point_operations_so_far - before,
        flops_before=before,
    )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
