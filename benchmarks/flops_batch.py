"""The CPU time of `Model.batch()` for 8 documents, beside a plain loop over `per_token()`.

On a 2.0 GHz Xeon, batch() takes 4 to 12 µs in the fastest of 300 rounds. That is 0.26 (llama) to
0.74 (qwen2_5_vl) times as long as the loop.
"""

import time
import timeit

import perfd

LENGTHS = [4096, 3000, 2048, 1700, 1024, 600, 256, 31]
CASES = {
    "llama": ({"model_type": "llama"}, {}),
    "deepseek_v3, padded": ({"model_type": "deepseek_v3"}, {"padded_to": 4096}),
    "gpt_oss (a window), padded": ({"model_type": "gpt_oss"}, {"padded_to": 4096}),
    "llava, 8 images": ({"model_type": "llava"}, {"images": 8}),
    "qwen2_5_vl, 8 images": ({"model_type": "qwen2_5_vl"}, {"images": [(1, 32, 20)] * 8}),
}


CALLS, ROUNDS = 200, 300


def timers(model, options):
    calls = (
        lambda: model.batch(LENGTHS, **options),
        lambda: sum(n * model.per_token(n) for n in LENGTHS),
    )
    return [timeit.Timer(call, timer=time.process_time) for call in calls]


def main():
    """The fastest of many short rounds, taken in turn: a shared machine's speed varies."""
    pairs = {
        name: timers(perfd.flops.from_config(config, recompute="full"), options)
        for name, (config, options) in CASES.items()
    }
    fastest = {timer: float("inf") for pair in pairs.values() for timer in pair}
    for _ in range(ROUNDS):
        for timer in fastest:
            fastest[timer] = min(fastest[timer], timer.timeit(CALLS) / CALLS * 1e6)
    print(f"{'':28}{'batch()':>10}{'loop':>10}{'ratio':>8}")
    for name, pair in pairs.items():
        ours, loop = (fastest[timer] for timer in pair)
        print(f"{name:28}{ours:7.1f} µs{loop:7.1f} µs{ours / loop:8.2f}")


if __name__ == "__main__":
    main()
