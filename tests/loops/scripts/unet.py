import diffusers
import torch

from tests.loops.scripts.common import seeded, train_with_ddp

ROWS = 2


def make_model():
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def batch_for(seed):
    return torch.randn(ROWS, 3, 8, 8, generator=seeded(seed))


def loss_of(model, images):
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    noisy = diffusers.DDPMScheduler().add_noise(images, noise, times)
    return torch.nn.functional.mse_loss(model(noisy, times).sample, noise)


if __name__ == "__main__":
    train_with_ddp(make_model, batch_for, loss_of)
