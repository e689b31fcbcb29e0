"""A trainer that times itself, so that a busy machine cannot make a comparison fail."""

from pytest import approx

# Ten steps of 1000 tokens and 2e13 FLOPs. Prints the least and the most time that can lie
# between its first report and its last.
TEN_STEPS = """
import time, perfd
moments = []
for step in range(1, 11):
    time.sleep(0.05)
    moments.append(time.monotonic())
    perfd.client.report(step, 1000, 2e13)
    moments.append(time.monotonic())
print(moments[-2] - moments[1], moments[-1] - moments[0])
"""


def rate_of(amount_per_step, output):
    """Compares equal to any rate that the trainer's own clock allows."""
    highest, lowest = (9 * amount_per_step / float(seconds) for seconds in output.split())
    return approx((highest + lowest) / 2, abs=(highest - lowest) / 2)
