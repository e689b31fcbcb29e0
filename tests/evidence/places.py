"""The lines of job.py, found by the comments at their ends."""

from pathlib import Path

JOB = Path(__file__).with_name("job.py")
# Each hang, and the function that it is in.
HANGS = {"loader": "decode_image", "forward": "attend", "backward": "backward", "lock": "write_log"}


def line(comment):
    lines = JOB.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"  # {comment}"))
    return f"job.py:{number}"
