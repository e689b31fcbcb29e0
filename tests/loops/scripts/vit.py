import torch
import transformers

from tests.loops.scripts.common import seeded, train_with_ddp

ROWS = 4


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_hidden_layers=2, **sizes)
    return transformers.ViTForImageClassification(config)


def batch_for(seed):
    pixels = torch.randn(ROWS, 3, 16, 16, generator=seeded(seed))
    return {"pixel_values": pixels, "labels": torch.arange(ROWS) % 2}


def loss_of(model, batch):
    return model(**batch).loss


if __name__ == "__main__":
    train_with_ddp(make_model, batch_for, loss_of)
