"""Stacks and exceptions as torch gives them."""

from perfd._evidence import Collectives, Failure, Frame, Stack


def stack(*places, thread="MainThread"):
    """Each place is `file:line function`. Only a file under /app is the user's own."""
    frames = []
    for place in ("/app/train.py:120 <module>", *places):
        where, function = place.split(" ", 1)
        file, line = where.split(":")
        is_library = not file.startswith("/app")
        frames.append(Frame(file=file, line=int(line), function=function, library=is_library))
    return Stack(thread=thread, frames=tuple(frames))


BACKWARD = stack("/app/train.py:88 main", "torch/autograd/graph.py:9 _engine_run_backward")
LOADER = stack("torch/utils/data/dataloader.py:7 __next__", "/app/data.py:41 decode_image")
ITEM = stack("/app/train.py:95 main")  # on a GPU, the host runs ahead and waits at .item()
PEER_ERROR = Failure(
    exception="RuntimeError",
    message="Connection closed by peer",
    traceback=BACKWARD,
    from_a_peer=True,
)
NAN = Failure(exception="ValueError", message="a NaN", traceback=stack("/app/model.py:7 attend"))


def inside(function, line=90):
    return stack(
        f"/app/train.py:{line} main", f"torch/distributed/distributed_c10d.py:5 {function}"
    )


def group(entered, pending=None, *, number=None, name="nccl:0", elements=1000):
    number = pending and (number or entered)
    return Collectives(
        group=name, entered=entered, pending=pending, number=number, elements=pending and elements
    )


def place(ranks, where, *collectives):
    for rank in ranks:
        rank.threads = where if isinstance(where, tuple) else (where,)
        rank.collectives = collectives or None
