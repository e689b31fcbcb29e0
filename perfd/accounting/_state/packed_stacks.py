"""Stores stacks in little memory. Only those that are shown are unpacked again."""

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from perfd._evidence import MAX_FRAMES, Frame, Stack, shortened

_MOST_BYTES = 6 * 1024  # of one rank's packed stacks. A real one takes about 1 kB
_C10D = "torch/distributed/distributed_c10d.py"
_MEGATRONS_PIPELINE = "megatron/core/pipeline_parallel/"
_BACKWARD = ("_engine_run_backward", "backward")


@dataclass(frozen=True, kw_only=True, slots=True)
class PackedStacks:
    """One rank's stacks, with the facts that the daemon compares ranks by."""

    data: str
    key: str  # equal for equal stacks, also if the nodes have the code in different folders
    place: Frame | None  # the innermost frame of the user's own code, if there is one
    innermost: Frame | None
    collective: str | None  # the function that talks to other ranks, if it is inside one
    is_in_autograd: bool  # and in no Python code below it. DDP waits there
    is_in_a_loader: bool

    @classmethod
    def of(cls, threads: Sequence[Stack]) -> "PackedStacks":
        # A thread that runs the backward pass goes on where the training thread's stack ends.
        frames = [frame for thread in threads[:2] for frame in thread.frames]
        innermost = frames[-1] if frames else None
        shape = [[(base_name(f.file), f.line, f.function) for f in t.frames] for t in threads]
        return cls(
            data=_pack(threads),
            key=hashlib.blake2b(ascii(shape).encode(), digest_size=8).hexdigest(),
            place=next((frame for frame in reversed(frames) if not frame.library), innermost),
            innermost=innermost,
            collective=_collective(frames),
            is_in_autograd=innermost is not None
            and innermost.file.startswith("torch/autograd/")
            and innermost.function in _BACKWARD,
            is_in_a_loader=any(frame.file.startswith("torch/utils/data/") for frame in frames),
        )

    def unpack(self) -> tuple[Stack, ...]:
        threads = json.loads(zlib.decompress(base64.b64decode(self.data)))
        return tuple(
            Stack(
                thread=name,
                frames=tuple(Frame(file=a, line=b, function=c, library=d) for a, b, c, d in frames),
                omitted=omitted,
                omitted_at=omitted_at,
            )
            for name, frames, omitted, omitted_at in threads
        )


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _pack(threads: Sequence[Stack], most: int = MAX_FRAMES) -> str:
    rows = [
        (
            stack.thread,
            [(frame.file, frame.line, frame.function, frame.library) for frame in stack.frames],
            stack.omitted,
            stack.omitted_at,
        )
        for stack in (shortened(thread, most) for thread in threads)
    ]
    data = base64.b64encode(zlib.compress(json.dumps(rows).encode())).decode()
    return data if len(data) <= _MOST_BYTES or not most else _pack(threads, most // 2)


def _collective(frames: Sequence[Frame]) -> str | None:
    """Return the outermost function that talks to other ranks, such as `barrier`."""
    files = (_C10D, f"{_MEGATRONS_PIPELINE}p2p_communication.py")
    called = next((frame.function for frame in frames if frame.file.endswith(files)), None)
    if called or not frames:
        return called
    last = frames[-1]  # such as a pipeline's _wait_batch_p2p, or DTensor's wait_tensor
    if last.file.endswith(f"{_MEGATRONS_PIPELINE}schedules.py") and "interleaving" in last.function:
        return "wait"  # for a send or a receive that runs beside the compute
    is_a_wait = last.file.startswith("torch/distributed/") and "wait" in last.function
    return last.function if is_a_wait else None
