"""perfd.flops.count, where torch's counter alone reads too little."""

import pytest
import torch

import perfd
from tests.support.models import build, counted, step_of, tiny_config


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attn_implementation": "sdpa"}),
        ("mixtral", {"experts_implementation": "grouped_mm"}),
        ("mixtral", {"experts_implementation": "batched_mm", "attn_implementation": "sdpa"}),
    ],
)
def test_fused_operators_count_as_their_eager_forms(model_type, options):
    eager = perfd.flops.count(step_of(build(tiny_config(model_type))))
    fused = step_of(build(tiny_config(model_type), **options))
    assert counted(fused) < counted(step_of(build(tiny_config(model_type))))
    assert perfd.flops.count(fused) == eager


def test_a_convolution_and_a_vector_product():
    layer, vector = torch.nn.Conv2d(3, 5, 2), torch.ones(7)
    total = perfd.flops.count(
        lambda: (layer(torch.ones(1, 3, 8, 8))[0, 0] @ vector).sum().backward()
    )
    # The input needs no gradient, and that of the product is an outer one, with no sums.
    assert (total, total.attention) == (2 * 2 * (49 * 5 * 12) + 2 * 49, "full")


@torch.library.custom_op("perfd_tests::fast_attn", mutates_args=())
def fast_attn(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def test_an_operator_without_a_formula_is_an_error_and_not_a_zero():
    def step():
        fast_attn(torch.ones(4, 4) @ torch.ones(4, 4))

    with pytest.raises(ValueError, match="no formula for perfd_tests::fast_attn"):
        perfd.flops.count(step)
    formulas = {"perfd_tests::fast_attn": lambda x, **_: 2 * x[0] ** 3}
    assert perfd.flops.count(step, formulas) == 2 * 2 * 4**3
    with pytest.raises(ValueError, match="no matmul"):
        perfd.flops.count(lambda: torch.ones(3) + 1)
    with pytest.raises(ValueError, match="not an operator"):
        perfd.flops.count(step, {"aten.mm": len})


@pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_a_grouped_convolutions_backward_is_twice_its_forward(kind):
    layers = torch.nn.Sequential(
        kind(8, 12, 3, stride=2, groups=4), torch.nn.Upsample(scale_factor=2, mode="bilinear")
    )
    pixels = torch.ones(2, 8, 9, 9, requires_grad=True)
    forward = counted(lambda: layers(pixels))
    assert perfd.flops.count(lambda: layers(pixels).sum().backward()) == 3 * forward
