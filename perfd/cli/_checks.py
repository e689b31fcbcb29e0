"""Holds the checks of `perfd doctor`. They change nothing, and send the daemon no snapshot."""

import contextlib
import difflib
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, Literal, NamedTuple

from perfd._version import __version__
from perfd.accounting._kinds import IMPLAUSIBLE_MFU, KINDS
from perfd.accounting._summary.reasons import NO_FLOPS, TOO_EARLY
from perfd.cli._reader import Reader, needs_token, token_from
from perfd.client._environment.identity import identify
from perfd.client._environment.run_name import shown_default_name
from perfd.client._options import VARIABLES, Options, resolve, wrong_variables
from perfd.client._transport import Connection, DaemonError, tls_fix
from perfd.devices.peaks import PeaksFileError, load_peaks_file
from perfd.devices.rating import PeakResolver
from perfd.devices.readings import Gpu, NodeStatus
from perfd.protocol import HEALTH_PATH, RUNS_PATH, Snapshot, read_variable
from perfd.server.settings import Settings, SettingsError, read_settings

Environ = Mapping[str, str]

_TIMEOUT_SECONDS = 5.0
_MOST_RUNS = 10
_DAEMONS_VARIABLES = [f"PERFD_{setting.name.upper()}" for setting in fields(Settings)]
_KNOWN = {*VARIABLES, *_DAEMONS_VARIABLES, "PERFD_PROMETHEUS_URL"}  # the last is Grafana's
_IN_A_CONTAINER = "In a container, pass --gpus all and NVIDIA_DRIVER_CAPABILITIES=utility."
_NO_DAEMON_FIX = (
    "Start `perfd serve`, or train under `perfd run`. If the daemon is on another node, start it "
    "with --listen 0.0.0.0:9473 and set PERFD_URL here. From a container, use --network host."
)
_NVML_FIXES = {
    "LibraryNotFound": f"Install the driver's libnvidia-ml.so.1. {_IN_A_CONTAINER}",
    "DriverNotLoaded": "Load the kernel's driver with `modprobe nvidia`, or reboot.",
    "LibRmVersionMismatch": "The driver was upgraded, but the kernel still runs the old one. "
    "Reboot the node.",
    "NoPermission": "Give this user access to /dev/nvidia*.",
}


class Check(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str
    fix: str = ""


def sections(environ: Environ) -> Iterator[tuple[str, Iterator[Check]]]:
    options = resolve({}, {**environ, "PERFD_STRICT": "0"})
    yield "Variables", _variables(environ, options)
    yield "Identity", _identity(environ, options)
    yield "Daemon", _daemon(environ, options)
    yield "GPUs", _gpus(environ, options)


def _variables(environ: Environ, options: Options) -> Iterator[Check]:
    checks = []
    ours = sorted(
        name for name in environ if name.upper().startswith(("PERFD", "PREFD_", "PERF_D"))
    )
    # Kubernetes sets such variables for a service named perfd.
    ours = [name for name in ours if not name.startswith(("PERFD_PORT_", "PERFD_SERVICE_"))]
    for name in ours:
        if name not in _KNOWN and not environ[name].startswith("tcp://"):
            near = difflib.get_close_matches(name.upper(), _KNOWN, 1, 0.75)
            fix = (
                f"Did you mean {near[0]}?" if near else "Unset it. The docs list perfd's variables."
            )
            checks.append(Check("FAIL", f"perfd has no variable named {name}.", fix))
    problems = dict(wrong_variables(environ))
    for name in _DAEMONS_VARIABLES:
        try:
            read_settings({}, {name: environ.get(name, "")})
        except SettingsError as error:
            problems.setdefault(name, str(error))
    checks += [
        Check("FAIL", f"{text}.", f"Correct or unset {name}.") for name, text in problems.items()
    ]
    if options.disabled:
        checks.append(Check("FAIL", "PERFD_DISABLED is set, so nothing is sent.", "Unset it."))
    yield from checks or [
        Check("ok", f"Set: {', '.join(ours)}." if ours else "No PERFD_* variable is set.")
    ]


def _identity(environ: Environ, options: Options) -> Iterator[Check]:
    identity = identify(options.run, environ)
    info = identity.rank_info
    source = (
        "because no launcher's variables are set"
        if info.launcher == "none"
        else f"from {info.launcher}'s variables"
    )
    yield Check("ok", f"Rank {info.rank} of {info.world_size} on {identity.host}, {source}.")
    if info.launcher == "none" and all(environ.get(name) for name in ("RANK", "WORLD_SIZE")):
        given = f"RANK={environ['RANK']} and WORLD_SIZE={environ['WORLD_SIZE']}"
        fix = "Set both to whole numbers, with RANK below WORLD_SIZE, or unset them."
        yield Check("FAIL", f"{given} are ignored.", fix)
    if options.run:
        yield Check("ok", f"The run is named {options.run}.")
    else:
        yield Check(
            "ok",
            f"The run is named {shown_default_name(info, environ)}, unless you set PERFD_RUN.",
        )
    if options.scope == "job" and options.reporting_rank >= info.world_size > 1:
        text = f"No rank reports: PERFD_REPORTING_RANK is not one of the {info.world_size} ranks."
        yield Check("FAIL", text, "Lower it, or use -1 for the last rank.")
    if info.world_size > 1 and info.world_size % options.shared_by:
        text = f"PERFD_SHARED_BY={options.shared_by} does not divide the world size."
        yield Check("FAIL", text, "Set it to the number of ranks that report the same batch.")


def _daemon(environ: Environ, options: Options) -> Iterator[Check]:
    url = options.url
    with contextlib.closing(Connection(url, options.token, _TIMEOUT_SECONDS)) as daemon:
        try:
            health = daemon.request(HEALTH_PATH)
            if health.get("service") != "perfd":
                raise DaemonError("the server there is not a perfd daemon")
        except DaemonError as error:
            if fix := tls_fix(error):
                yield Check("FAIL", f"perfd cannot connect to {url} ({error}).", f"{fix}.")
            else:
                yield Check("FAIL", f"No daemon answers at {url} ({error}).", _NO_DAEMON_FIX)
            return
    ours = (
        "" if health.get("version") == __version__ else f" This command is version {__version__}."
    )
    yield Check("ok", f"perfd {health.get('version')} answers at {url}.{ours}")
    if problem := health.get("write_problem"):
        what, _, fix = str(problem).partition(": ")
        yield Check(
            "FAIL",
            f"The daemon refuses reports from this machine: {what}.",
            f"{fix[:1].upper()}{fix[1:]}.",
        )
    else:
        yield Check("ok", "The daemon accepts reports from this machine.")
    if problem := health.get("nvml_problem"):
        yield Check("note", f"The daemon has no GPU readings: {problem}. MFU does not need them.")
    yield from _runs(environ, options)


def _runs(environ: Environ, options: Options) -> Iterator[Check]:
    read_token = None
    with contextlib.suppress(ValueError):  # the check of the variables reports it
        read_token = token_from(environ, "PERFD_READ_TOKEN")
    reader = Reader(options.url, options.token, read_token, _TIMEOUT_SECONDS)
    with contextlib.closing(reader):
        try:
            runs = reader.request(f"{RUNS_PATH}?ranks=false")["runs"]
        except DaemonError as error:
            if needs_token(error):
                what = "the token is wrong" if read_token else "it needs a token"
                fix = "Set PERFD_READ_TOKEN to the daemon's --read-token."
                yield Check("FAIL", f"The daemon refuses reads: {what}.", fix)
            else:
                yield Check(
                    "FAIL",
                    f"The daemon does not list its runs ({error}).",
                    "Read the daemon's log.",
                )
            return
    runs = [run for run in runs if options.run in (None, run["run"]) and run["local_devices"]]
    if not runs:
        fix = "Call perfd.client.report(step, tokens, flops) after each step, or use `perfd run`."
        yield Check(
            "note",
            f"No run{f' named {options.run}' * bool(options.run)} is live on this daemon.",
            fix,
        )
    for run in sorted(runs, key=lambda run: run["mfu_ratio"] is not None)[:_MOST_RUNS]:
        yield _run(run)


def _run(run: dict[str, Any]) -> Check:
    start = f"{run['run']} is {run['state']}"
    if doubts := [f["message"] for f in run["findings"] if f["kind"] == IMPLAUSIBLE_MFU.name]:
        what, fix = _cause_and_fix(doubts[0])
        return Check("FAIL", f"{start}. {what}.", fix)
    if run["mfu_ratio"] is not None:
        return Check("ok", f"{start}, at an MFU of {run['mfu_ratio']:.1%}.")
    reason = run["absent"]["mfu_ratio"]
    code = run["absent_codes"]["mfu_ratio"] if "absent_codes" in run else _infer_code(run)
    if run["state"] == "starting" or code == TOO_EARLY.code:
        return Check("note", f"{start}. {reason}")
    what, fix = _cause_and_fix(reason)
    if code == NO_FLOPS.code:
        fix = f"Pass flops to report(). perfd.flops can count them. {fix}"
    return Check("FAIL", f"{start}, without an MFU. {what}.", fix or "Try again in a few seconds.")


def _infer_code(run: dict[str, Any]) -> str:
    """Work out why a live run has no MFU, for an older daemon that sends no codes."""
    if run["tokens_per_second"] is not None and run["model_flops_per_second"] is None:
        return NO_FLOPS.code
    withholding = [name for name, kind in KINDS.items() if kind.withholds_mfu]
    return next((f["kind"] for f in run["findings"] if f["kind"] in withholding), TOO_EARLY.code)


def _cause_and_fix(message: str) -> tuple[str, str]:
    """Split a message after its first sentence, for the layout.

    A quoted name may hold a full stop.
    """
    match = re.match(r'((?:"(?:\\.|[^"\\])*"|[^"])*?)\. (.*)', message, re.DOTALL)
    return (match[1], match[2]) if match else (message.removesuffix("."), "")


def _read_node() -> NodeStatus:
    from perfd.devices.nvml import Nvml
    from perfd.devices.poller import Poller

    poller = Poller(Nvml(_TIMEOUT_SECONDS, everything=False).read, _TIMEOUT_SECONDS, time.monotonic)
    poller.start(2 * _TIMEOUT_SECONDS)
    poller.stop()
    return poller.status()


def _binding() -> Iterator[Check]:
    from perfd.devices.nvml import BINDING_FIX, binding_problem

    if problem := binding_problem():
        yield Check("note", problem, BINDING_FIX)


def _gpus(environ: Environ, options: Options) -> Iterator[Check]:
    try:
        peaks = read_variable(environ, "PERFD_PEAKS")
        resolver = PeakResolver(load_peaks_file(peaks) if peaks else {}, "here")
    except PeaksFileError as error:
        resolver = PeakResolver({}, "here")
        yield Check("FAIL", f"{error}.", "Correct the file. A daemon cannot start with it.")

    try:
        node = _read_node()
    except ModuleNotFoundError:
        node = NodeStatus()
        fix = "Run `pip install nvidia-ml-py`, or run `perfd doctor` where the daemon is installed."
        yield Check(
            "note",
            "The GPUs cannot be checked here, because nvidia-ml-py is missing. A trainer does not "
            "need it.",
            fix,
        )
    if node.driver:
        yield Check("ok", f"The NVIDIA driver {node.driver} and its library work.")
        yield from _binding()
    elif node.problem_code == "LibraryNotFound" and not os.path.exists("/dev/nvidiactl"):
        yield Check("note", f"No NVIDIA driver was found. {_IN_A_CONTAINER}")
    elif node.problem:
        otherwise = (
            "Try `nvidia-smi`, and read `dmesg`. If this is a container, you may have to create it "
            "again."
        )
        fix = _NVML_FIXES.get(node.problem_code or "", otherwise)
        yield Check("FAIL", f"There are no GPU readings: {node.problem}.", fix)

    if node.driver and not node.gpus:
        yield Check("note", "The driver shows no GPU to this process.", _IN_A_CONTAINER)
    for gpu in node.gpus:
        yield from _gpu(gpu, node, resolver, options)
    if not node.gpus and (options.device_name or options.peak_tflops):
        yield _peak("The device", None, node, resolver, options)
    elif not node.gpus:
        fix = "Set PERFD_PEAK_TFLOPS to its dense TFLOP/s, which `perfd calibrate` measures."
        yield Check("note", "A CPU, or a device that is not in the table, has no MFU.", fix)


def _gpu(gpu: Gpu, node: NodeStatus, resolver: PeakResolver, options: Options) -> Iterator[Check]:
    name = f"GPU {gpu.index}"
    if not gpu.up:
        yield Check(
            "FAIL",
            f"{name} does not answer.",
            "Look for an Xid error in `dmesg`, and reset the GPU.",
        )
    elif not gpu.is_partitioned:
        yield _peak(name, gpu.uuid, node, resolver, options)
    elif not gpu.slices:
        fix = "Create a slice with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off."
        yield Check("note", f"{name} has MIG on, but this process sees no slice of it.", fix)
    for each in gpu.slices if gpu.up else ():
        yield _peak(f"A slice of {name}", each.uuid, node, resolver, options)


def _peak(
    what: str, uuid: str | None, node: NodeStatus, resolver: PeakResolver, options: Options
) -> Check:
    if options.peak_tflops == "measure":
        return Check("ok", f"{what}: init() measures its peak.")
    snapshot = Snapshot(
        run="doctor",
        client_id="doctor",
        sequence=0,
        age_seconds=0,
        seconds_since_report=0,
        boot_id="here",
        device_uuids=(uuid,) if uuid else (),
        device_name=options.device_name,
        precision=options.precision,
        peak_tflops=options.peak_tflops,
    )
    found = resolver.resolve(snapshot, node.gpus)
    what += f" is {found.device}" if found.device else ""
    if found.peak_flops_per_second is None:
        problem, fix = _cause_and_fix(found.problem or "")
        return Check("FAIL", f"{what}. {problem}.", fix)
    sources = {"client": "PERFD_PEAK_TFLOPS", "file": "the peaks file", "measured": "a measurement"}
    peak = f"{found.peak_flops_per_second / 1e12:.5g} TFLOP/s in {found.precision}"
    return Check("ok", f"{what}: {peak}, from {sources.get(found.source, 'the built-in table')}.")
