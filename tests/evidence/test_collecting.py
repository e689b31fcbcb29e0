"""What the client collects, and that collecting it cannot harm the trainer."""

import _thread
import contextlib
import json
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch._utils import ExceptionWrapper

from perfd._evidence import Collectives, Failure, Frame, Stack
from perfd.client._evidence import collector
from perfd.client._evidence.collectives import FlightRecorder
from perfd.client._evidence.failures import describe
from perfd.client._evidence.stacks import training_stacks
from perfd.client._transport import encode
from perfd.server.intake import parse_snapshot
from tests.support.processes import python_command, run, run_python
from tests.support.snapshots import snapshot

C10D = "torch._C._distributed_c10d"
# Each call has to make a frame object for the idle threads, which may start a collection.
COLLECTIONS_INSIDE = """
    import faulthandler, gc, sys, threading, time
    from perfd.client._evidence.stacks import current_frames

    def idle():
        while True:
            (lambda: time.sleep(0.001))()

    class Garbage:
        def __init__(self):
            self.me, self.local = self, threading.local()  # to free it takes the threads' lock

    for _ in range(8):
        threading.Thread(target=idle, daemon=True).start()
    faulthandler.dump_traceback_later({seconds}, exit=True)
    for number in range(300):
        time.sleep(0.002)
        gc.disable()
        Garbage()
        gc.set_threshold(gc.get_count()[0] + number % 8 + 1)
        gc.enable()
        {call}()
"""


def test_a_garbage_collection_cannot_start_inside_the_look():
    run_python(COLLECTIONS_INSIDE.format(call="current_frames", seconds=60))


@pytest.mark.skipif(not (3, 11) <= sys.version_info < (3, 11, 9), reason="this Python is not prone")
def test_without_the_guard_the_same_program_deadlocks():
    result = run(python_command(COLLECTIONS_INSIDE.format(call="sys._current_frames", seconds=4)))
    assert (result.returncode, result.stderr.startswith("Timeout")) == (1, True)


def test_the_collector_stays_as_the_trainer_sets_it_even_if_the_look_is_refused():
    code = """
        import contextlib, gc, sys, threading
        from perfd.client._evidence.stacks import current_frames

        def look():
            while True:
                with contextlib.suppress(PermissionError):
                    current_frames()

        sys.setswitchinterval(1e-6)
        threading.Thread(target=look, daemon=True).start()
        for number in range(100_000):
            (gc.enable if number % 2 else gc.disable)()
            assert all(gc.isenabled() == number % 2 for _ in range(5))
    """
    run_python(code)
    code = """
        import contextlib, gc, sys
        from perfd.client._evidence.stacks import current_frames

        def refuse(event, _):
            if event == "sys._current_frames":
                raise PermissionError

        sys.addaudithook(refuse)
        for switch in (gc.disable, gc.enable):
            switch()
            with contextlib.suppress(PermissionError):
                current_frames()
            print(gc.isenabled())
    """
    assert run_python(code).stdout.split() == ["False", "True"]


@contextlib.contextmanager
def waiting(start, depth=0):
    """Have a thread wait inside `hook`, below this many calls of `layer`."""
    entered, lock, secret = [], threading.Lock(), "hunter2"
    ready = threading.Event()

    def hook():
        entered.append((threading.get_ident(), secret))
        ready.set()
        with lock:
            pass

    def layer(depth=depth):
        return layer(depth - 1) if depth else hook()

    with lock:
        start(layer)
        ready.wait()
        yield entered[0][0]


def by_python(target):
    threading.Thread(target=target, name="trainer").start()


def test_autograds_thread_follows_the_training_thread_and_others_are_left_out():
    """Python did not start the thread on which CUDA runs the backward pass."""
    with (
        waiting(by_python) as trainer,
        waiting(by_python),
        waiting(lambda target: _thread.start_new_thread(target, ())),
    ):
        own, *others = training_stacks(trainer)
    assert own.thread == "trainer"
    assert [f.function for f in own.frames if not f.library] == ["layer", "hook"]
    functions = [[frame.function for frame in each.frames[:2]] for each in others]
    assert functions.count(["layer", "hook"]) == 1
    assert "hunter2" not in repr((own, others))


def test_a_deep_stack_keeps_both_of_its_ends():
    with waiting(by_python, depth=500) as trainer:
        stack = training_stacks(trainer)[0]
    assert (len(stack.frames), stack.frames[0].function) == (64, "_bootstrap")
    assert "hook" in [frame.function for frame in stack.frames[-4:]]
    assert 440 < stack.omitted < 446


def entry(number, name="nccl:all_reduce", *, group="0", state="completed", **fields):
    """An entry as NCCL's recorder dumps it. The watchdog retires it some time after its end."""
    return {
        "profiling_name": name,
        "process_group": [group, "default_pg"],
        "collective_seq_id": number,
        "is_p2p": False,
        "input_sizes": [[4, 250]],
        "state": state,
        "retired": False,
        **fields,
    }


def recorder_with(monkeypatch, **dumps):
    monkeypatch.setitem(sys.modules, C10D, SimpleNamespace(**dumps))
    return FlightRecorder()


def dump_of(entries, calls):
    def dump(with_entries):
        calls.append(with_entries)
        status = {"0": {"last_enqueued_collective": len(entries)}}
        return json.dumps({"pg_status": status, **({"entries": entries} if with_entries else {})})

    return dump


def test_under_nccl_the_host_runs_ahead_and_the_oldest_unfinished_collective_counts(monkeypatch):
    entries = [
        entry(7, "nccl:_all_gather_base", group="3"),
        entry(25, retired=True),
        entry(26, state="started"),
        entry(27, "nccl:broadcast", state="scheduled"),
        entry(0, "nccl:recv 0<-1", group="4", state="scheduled", is_p2p=True),
    ]
    recorder = recorder_with(monkeypatch, _dump_nccl_trace_json=dump_of(entries, []))
    assert recorder.look(may_read_entries=True) is None
    assert recorder.look(may_read_entries=True) == (
        Collectives(group="nccl:0", entered=27, pending="all_reduce", number=26, elements=1000),
        Collectives(group="nccl:4", entered=0, pending="recv 0<-1", elements=1000),
        Collectives(group="nccl:3", entered=7),
    )


def test_the_entries_are_read_once_and_only_from_a_rank_that_stands_still(monkeypatch):
    entries, calls = [], []
    recorder = recorder_with(monkeypatch, _dump_fr_trace_json=dump_of(entries, calls))
    for number in range(3):
        entries.append(entry(number))
        recorder.look(may_read_entries=True)
    recorder.look(may_read_entries=False)
    assert True not in calls
    assert all(recorder.look(may_read_entries=True) for _ in range(3))
    assert calls.count(True) == 1


def running():
    return parse_snapshot(json.dumps(snapshot("job", 10)).encode())


def answer(asked, base):
    for _ in range(2):
        asked.request = "collectives"
        made = asked.add_to(base, threading.main_thread().ident)
    return made


def on_another_thread(function, *arguments):
    made = []
    thread = threading.Thread(target=lambda: made.append(function(*arguments)))
    thread.start()
    thread.join()
    return made[0]


@pytest.mark.parametrize(
    "dump",
    [None, lambda: "{}", lambda _: b"\x80", lambda _: "[]", dump_of([{"new": "form"}], [])],
    ids=["no function", "other arguments", "no JSON", "other keys", "other entries"],
)
def test_a_changed_torch_costs_only_the_collectives(monkeypatch, dump):
    recorder_with(monkeypatch, **({"_dump_fr_trace_json": dump} if dump else {}))
    stacks = on_another_thread(answer, collector.Collector(), running()).stacks
    assert stacks.collectives is None
    assert "on_another_thread" in [frame.function for frame in stacks.threads[0].frames]


def test_nothing_is_collected_unless_the_daemon_asks(monkeypatch):
    looks = []
    monkeypatch.setattr(collector, "training_stacks", looks.append)
    recorder_with(monkeypatch, _dump_fr_trace_json=dump_of([], looks))
    base = running()
    assert (collector.Collector().add_to(base, None), looks) == (base, [])


@pytest.mark.parametrize("stages", [0, 13, 16])
def test_the_largest_evidence_leaves_the_snapshot_within_a_released_daemons_limit(
    monkeypatch, stages
):
    wide = "\N{GRINNING FACE}" * 256
    stack = Stack(thread=wide, frames=(Frame(file=wide, line=1, function=wide),) * 64)
    monkeypatch.setattr(collector, "training_stacks", lambda _: (stack,) * 4)
    entries = [entry(1, wide, group=f"{n}{wide}", state="started") for n in range(100)]
    recorder_with(monkeypatch, _dump_fr_trace_json=dump_of(entries, []))
    names = [{"name": f"{n}{wide}"[:256], "done": 1, "seconds": 1} for n in range(stages)]
    base = parse_snapshot(json.dumps(snapshot("job", 10, stages=names)).encode())
    asked = collector.Collector()
    asked.failure = Failure(exception=wide, message=wide, traceback=stack)
    body = encode(answer(asked, base))
    assert len(body) <= min(64 * 1024, len(encode(base)) + 16 * 1024)
    assert replace(parse_snapshot(body), stacks=None, failure=None) == base


def raised(error, after=None):
    try:
        try:
            if after:
                raise after
        finally:
            raise error
    except BaseException as caught:
        return caught


class DistBackendError(RuntimeError):
    pass


LOST_PEER = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544] Connection closed by peer"


@pytest.mark.parametrize(
    ("error", "from_a_peer", "out_of_memory"),
    [
        (RuntimeError(LOST_PEER), True, False),
        (DistBackendError("NCCL communicator was aborted on rank 0."), True, False),
        (DistBackendError("NCCL error: remote process exited or there was a network"), True, False),
        (DistBackendError("NCCL error: Cuda failure 'out of memory'"), False, True),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), False, True),
        (MemoryError(), False, True),
        (ConnectionResetError("Connection reset by peer"), False, False),  # from a data server
        (RuntimeError("DataLoader timed out after 5 seconds"), False, False),
    ],
)
def test_a_peers_error_and_a_lack_of_memory_are_recognised(error, from_a_peer, out_of_memory):
    failure = describe(raised(error), with_text=True)
    assert (failure.from_a_peer, failure.out_of_memory) == (from_a_peer, out_of_memory)


def test_a_barrier_that_fails_in_a_finally_does_not_hide_the_first_exception():
    failure = describe(raised(RuntimeError(LOST_PEER), after=KeyError("label")), with_text=True)
    assert (failure.exception, failure.from_a_peer) == ("KeyError", False)
    failure = describe(raised(OSError("cleanup"), after=RuntimeError(LOST_PEER)), with_text=True)
    assert failure.from_a_peer


@pytest.mark.parametrize("kind", [KeyError, json.JSONDecodeError])
def test_a_loader_workers_exception_has_its_own_message_and_place(kind):
    def decode_image():
        raise kind("a bad file\nprivate", *(["", 0] if kind is not KeyError else []))

    try:
        decode_image()
    except kind:
        sent = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises((kind, RuntimeError)) as caught:
        sent.reraise()
    failure = describe(caught.value, with_text=True)
    assert failure.message == {KeyError: r"'a bad file\nprivate'"}.get(kind, "a bad file")
    functions = [frame.function for frame in failure.traceback.frames]
    assert (functions[-1], "pytest_pyfunc_call" in functions) == ("decode_image", True)


def test_an_object_in_an_exception_is_never_printed():
    """To print a tensor on a GPU waits for that GPU."""
    printed = []

    class Tensor:
        def __repr__(self):
            printed.append(self)
            return "tensor"

    failure = describe(raised(AssertionError(Tensor())), with_text=True)
    assert (failure.exception, failure.message, printed) == ("AssertionError", "", [])
