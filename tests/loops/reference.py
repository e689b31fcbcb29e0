"""torch's own count, with attention in the form that torch can count on a CPU."""

from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.models import counted


def torchs_count(step):
    with sdpa_kernel(SDPBackend.MATH):
        return counted(step)
