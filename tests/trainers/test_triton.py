"""The real Triton, whose kernels no counter of torch's can see."""

from pathlib import Path

SCRIPT = Path(__file__).with_name("with_triton.py")


def test_a_kernel_with_a_matmul_withholds_mfu_and_is_named(under_perfd):
    summary, output = under_perfd("triton", "python", SCRIPT, "mixes", TRITON_INTERPRET=1)
    assert (summary["step"], summary["trained_flops"], summary["mfu_ratio"]) == (20, None, None)
    assert "the Triton kernel mixes" in output


def test_a_kernel_without_a_matmul_changes_nothing(under_perfd):
    summary, output = under_perfd("triton", "python", SCRIPT, "halves", TRITON_INTERPRET=1)
    assert summary["trained_flops"] == 20 * 2 * 2 * 16**3
    assert "no MFU" not in output
