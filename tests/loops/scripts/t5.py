import torch
import transformers

from tests.loops.scripts.common import padded, train_with_ddp


def make_model():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=104, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def batch_for(seed):
    return padded(seed) | {"labels": padded(seed + 500, longest=12)["labels"]}


def tokens_in(batch):
    return int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum())


def loss_of(model, batch):
    return model(**batch).loss


if __name__ == "__main__":
    train_with_ddp(make_model, batch_for, loss_of)
