"""Rules that list what is wrong with each run, and where."""

from tools.rules.promql import STATE_CODES, Record, copied, labelled

_STALLED, _SILENT = STATE_CODES["stalled"], STATE_CODES["silent"]
_LOST = "instance_run:perfd_lost:timestamp_seconds"
_ABANDONED = "instance_run:perfd_abandoned:info"
_SHARED_NAME = labelled("run:perfd_coverage:ratio > 1", "kind", "duplicate_rank")
_PARTLY_SEEN = "run:perfd_coverage:ratio > 0 < 1 unless on (run) perfd_local_ended_devices > 0"
_DAEMONS_FINDINGS = "perfd_run_finding and ignoring (kind, rank) perfd_local_devices > 0"


def _in_state(state: str, span: str) -> str:
    return f'max_over_time(perfd_run_state{{state="{state}"}}{span})'


def _worst_trouble(span: str) -> str:
    """While one node saves, the others read stalled. So beside a pause, all must see the stall."""
    failed, silent, stalled, paused = (
        _in_state(state, span) for state in ("failed", "silent", "stalled", "paused")
    )
    return f"""min by (run) (
        ({failed} == 1 or {_SILENT} * ({silent} == 1) or {_STALLED} * ({stalled} == 1)
            unless on (run) (max by (run) ({paused}) == 1 and min by (run) ({stalled}) == 0))
        unless ignoring (state) {_ABANDONED})"""


def _as_kind(codes: str) -> str:
    """Turn a state's code into the label `kind`."""
    return f'count_values by (run) ("kind", {codes})'


def _places(key: str, ranks: str, gpus: str, findings: str) -> str:
    """Return each rank's `node` and `gpu`. The node is the daemon that reads the GPU.

    If no daemon does, it is the rank's host. Without rank series, it is the rank's own daemon.
    """
    hosts = f"topk by ({key}) (1, {copied(ranks, 'node', 'host')})"
    readers = f"topk by (uuid) (1, {copied(gpus, 'node', 'instance')})"
    daemons = f"topk by ({key}) (1, {copied(findings, 'node', 'instance')})"
    return f"""({hosts} * on (uuid) group_left (node, gpu) {readers}
        or on ({key}) {hosts} or on ({key}) {daemons})"""


def _listed(*terms: str) -> str:
    return f"group by (run, kind, rank, node, gpu) ({' or '.join(terms)})"


def _without_vague(findings: str) -> str:
    """A hang or a failure that names no rank says no more than the run's state."""
    vague = " or ".join(labelled("vector(1)", "kind", k) for k in ("hung_rank", "failed_rank"))
    return f"{findings} unless on (kind, rank) ({vague})"


def _findings() -> str:
    """A lost node's own row stands for its ranks."""
    located, with_gpu = (
        f"run_rank_kind:perfd_located:info{matcher} unless on (run, instance) {_LOST}"
        for matcher in ("", '{gpu!=""}')
    )
    on_a_gpu = copied(with_gpu, "node", "instance")
    others = copied(copied(located, "node", "instance"), "node", "host")
    return _without_vague(_listed(f"{on_a_gpu} or on (run, rank, kind) {others}", _SHARED_NAME))


def _findings_now() -> str:
    """Say the same as `_findings` with one use of the findings, which are long to write out."""
    # If several daemons know a rank, the newest attempt counts.
    start = "max by (run, instance) (perfd_run_start_time_seconds)"
    ranks = f"perfd_rank_info * on (run, instance) group_left () {start}"
    places = _places("run, rank", ranks, 'perfd_gpu_up{uuid!=""}', 'perfd_run_finding{rank!=""}')
    placed = f"""run_rank_kind:perfd_suspect:info * on (run, rank) group_left (node, gpu) (
        {places} or on (run, rank) group by (run) (perfd_local_devices))"""
    return _without_vague(_listed(placed, _SHARED_NAME))


def _findings_earlier(span: str) -> str:
    """Without the rules, the past has only what single daemons have found."""

    def last(series: str) -> str:
        return f"last_over_time(perfd_{series}{span})"

    of_ranks, key = last('run_finding{rank!=""}'), "run, rank, instance"
    # A rank has no UUID until its first report.
    with_gpu, without = (last(f'rank_info{{uuid{test}""}}') for test in ("!=", "="))
    places = _places(key, f"{with_gpu} or on ({key}) {without}", last('gpu_up{uuid!=""}'), of_ranks)
    # As in the rules, some causes count only if every daemon has named them.
    some, every = (
        f"count by (run, cause) ({last(f'run_bottleneck_ratio{matcher}')})"
        for matcher in ('{cause=~"communication|gc|optimizer|rest"}', "")
    )
    daemons = f"count by (run) ({last('local_devices')})"
    bottleneck = f"{every} unless {some} < on (run) group_left () {daemons}"
    earlier = _listed(
        f"{of_ranks} * on ({key}) group_left (node, gpu) {places}",
        last('run_finding{rank="", kind!="bottleneck"}'),
        labelled(bottleneck, "kind", "bottleneck"),
    )
    return _without_vague(earlier)


def _outages_now() -> str:
    # If every daemon of a job has left Prometheus, no node is to blame.
    lost = f"{_LOST} and on (instance) up == 0 or {_LOST} and on (run) perfd_local_devices"
    heat = labelled("vector(1)", "problem", "PerfdGpuThermalThrottling")  # this is a finding
    faults = f"""topk by (uuid, problem) (
        1, instance_gpu_problem:perfd_gpu:info unless on (problem) {heat})
        * on (uuid) group_left (run) topk by (uuid) (1, last_over_time(perfd_local_gpu_info[3m]))"""
    return _listed(
        labelled(copied(lost, "node", "instance"), "kind", "lost_node"),
        copied(copied(faults, "node", "instance"), "kind", "problem"),
        labelled(f"{_PARTLY_SEEN} unless on (run) {_LOST}", "kind", "ranks_missing"),
        _as_kind("run:perfd_trouble:code"),
    )


def _kinds(findings: str) -> str:
    partly = labelled(_PARTLY_SEEN, "kind", "ranks_missing")
    return f"group by (run, kind) ({findings} or {_SHARED_NAME} or {partly})"


RECORDS = (
    Record(
        "run:perfd_trouble:code",
        "The state, if it is failed, silent or stalled. A long step after a pause is left out.",
        f"""run:perfd_state:code <= {_STALLED} != {STATE_CODES["paused"]} unless on (run) (
            run:perfd_state:code == {_STALLED} and on (run) (
                perfd_run_state{{state="running"}} == 1
                and ignoring (state) {_in_state("paused", "[30m]")} == 1))""",
        _worst_trouble,
    ),
    Record(
        "run_kind_node:perfd_finding:info",
        "Each finding of a run, with its place.",
        _findings(),
        _findings_earlier,
        _findings_now(),
    ),
    Record(
        "run_kind_node:perfd_outage:info",
        "Lost nodes, broken GPUs and stops. `kind` may be an alert's name or a state's code.",
        _outages_now(),
        lambda span: _as_kind(_worst_trouble(span)),
    ),
    # Without the rules, comparing all ranks of all runs would take too long.
    Record(
        "run_kind:perfd_problem:info",
        "The kinds of findings that each live run has.",
        _kinds("run_rank_kind:perfd_finding:info"),
        now=_kinds(_DAEMONS_FINDINGS),
    ),
    Record(
        "run_rank:perfd_findings:count",
        "The number of findings that name a rank.",
        'count by (run, rank) (run_rank_kind:perfd_suspect:info{rank!=""})',
        now='count by (run, rank) (perfd_run_finding{rank!=""})',
    ),
)
