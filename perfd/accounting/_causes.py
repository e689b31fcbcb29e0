"""Lists the avoidable causes of lost time, with the usual fix for each."""

from typing import NamedTuple

# Kernels never reach the peak. They count as avoidable only below the first of these shares of it,
# and then only as far as the second, which large models commonly reach.
POOR_KERNELS_RATIO, GOOD_KERNELS_RATIO = 0.2, 0.4


class Cause(NamedTuple):
    subject: str  # of the sentence "... takes 30% of the step time"
    advice: str


_CAUSES = {
    "kernels": Cause(
        "Running kernels far below the peak",
        "Use a larger batch on each device, mixed precision, or torch.compile.",
    ),
    "padding": Cause("Computing on padding", "Pack the sequences, or bucket them by length."),
    "optimizer": Cause(
        "The optimizer",
        "Use a fused optimizer, such as AdamW(fused=True), or more gradient accumulation.",
    ),
    "communication": Cause(
        "Communication",
        "Use more gradient accumulation or a larger batch, or check the network.",
    ),
    "waiting": Cause("Waiting for slower ranks", "Compare the ranks' phases to see which is slow."),
    "bubble": Cause(
        "The pipeline's bubble",
        "Use more micro-batches or more chunks on each rank, or give the pipeline stages equal "
        "work.",
    ),
    "gc": Cause(
        "Python's garbage collection",
        "Call gc.freeze() after set-up, or call gc.disable() and collect on all ranks in the same "
        "step.",
    ),
    "compile": Cause(
        "Compilation",
        "Run with TORCH_LOGS=recompiles to see why. Pad to fixed shapes, or use dynamic=True.",
    ),
    "rest": Cause(
        "Code outside the model and the optimizer",
        "Look for logging, .item(), a slow loss function, or a model under no_grad. Use "
        "perfd.client.phase() to time the parts of this code.",
    ),
    "data": Cause("Waiting for data", "Add loader workers or prefetching."),
    "eval": Cause("Evaluation", "Evaluate less often, or on less data."),
    "checkpoint": Cause("Saving", "Save less often, or asynchronously."),
    "other": Cause("Pausing", "Look at what runs inside pause()."),
    "stalled": Cause("Stalling", "Look in the log for what the ranks did in that time."),
    "generation": Cause("Generation", "Generate with vLLM, or make completions shorter."),
    "reward": Cause("Computing rewards", "Batch the reward functions, or run them in parallel."),
    "reference": Cause(
        "The reference model",
        "Precompute the reference model's log-probabilities if you can, or train without that "
        "model.",
    ),
    "weight_sync": Cause(
        "Sending weights to the generator", "Train for more steps on each generation."
    ),
}
# By what most often makes a rank the last of a step.
WAITING_ADVICE = {
    "lengths": "The ranks' batches differ in size from step to step. Bucket them by length, or "
    "pack them.",
    "passes": "The ranks' forward and backward passes take different times. Check that each rank "
    "gets equal work, and check the GPUs' clocks.",
    "data": "The ranks wait for data at different steps. Add loader workers or prefetching.",
    "gc": f"The ranks collect garbage at different steps. {_CAUSES['gc'].advice}",
    "host": "The ranks spend different times outside the model. Look for work that only some ranks "
    "do.",
}


def cause_of(name: str) -> Cause:
    fallback = Cause(
        f'The phase "{name}"', "Make this phase faster, or run it in parallel with training."
    )
    return _CAUSES.get(name, fallback)


def slow_kernel_seconds(pass_seconds: float, needed_seconds: float) -> float:
    """Return the avoidable part of passes whose FLOPs would need `needed_seconds` at the peak."""
    if not 0 < needed_seconds < POOR_KERNELS_RATIO * pass_seconds:
        return 0.0
    return pass_seconds - needed_seconds / GOOD_KERNELS_RATIO
