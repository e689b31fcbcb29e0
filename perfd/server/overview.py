"""Several daemons' answers to `GET /api/v1/runs`, as the one that a central daemon would give."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from perfd.accounting._kinds import KINDS
from perfd.accounting._summary.merge import merge_daemon_views
from perfd.accounting._summary.ranks import worst_first
from perfd.accounting._windows import recent_rates
from perfd.accounting.views import STATES, RunView
from perfd.server.replies import Runs, as_plain

_RUNS = TypeAdapter(Runs)


def parse(reply: dict[str, Any]) -> Runs:
    try:
        return _RUNS.validate_json(json.dumps(reply))
    except ValidationError:
        raise ValueError("its answer does not match this version of perfd") from None


def overview(answers: Mapping[str, Runs]) -> dict[str, Any]:
    """In plain JSON types: runs, ranks and GPUs, all worst first. `answers` are by URL."""
    heard_by: defaultdict[str, dict[str, RunView]] = defaultdict(dict)
    for url, answer in answers.items():
        for view in answer.runs:
            heard_by[view.run][url] = view

    views, history = [], {}
    for name, parts in heard_by.items():
        sources = [each for url in parts for each in answers[url].sources.get(name, ())]
        first = answers[next(iter(parts))]
        view, *others = parts.values()
        if others and sources:
            view = merge_daemon_views([view, *others], sources, first.limits, first.time)
        views.append(replace(view, ranks=worst_first(view.ranks)))
        points = recent_rates.joined(answers[url].history.get(name, ()) for url in parts)
        if others and any(KINDS[finding.kind].withholds_mfu for finding in view.findings):
            points = []  # no daemon knew of that when it noted its rates
        history[name] = [{key: getattr(point, key) for key in point.__slots__} for point in points]
    views.sort(key=lambda view: (STATES.index(view.state), not view.findings, view.run))

    # A rank may report to one daemon, and its GPU be read by another.
    users: defaultdict[str, list[str]] = defaultdict(list)
    for view in views:
        for uuid in view.local_gpus:
            users[uuid].append(view.run)
    gpus = {
        gpu.uuid or (url, gpu.index): {**vars(gpu), "runs": users[gpu.uuid], "daemon": url}
        for url, answer in answers.items()
        for gpu in answer.gpus
    }
    return {
        "time": max((answer.time for answer in answers.values()), default=None),
        "runs": [as_plain(view) for view in views],
        "history": history,
        "expired_evidence": [
            {"run": name, "daemon": url, **as_plain(evidence)}
            for url, answer in answers.items()
            for name, evidence in answer.expired_evidence.items()
        ],
        "gpus": sorted(gpus.values(), key=lambda gpu: -gpu["severity"]),
    }
