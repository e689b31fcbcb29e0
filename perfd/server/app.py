"""Defines the routes. They all run on the event loop's thread, which keeps the ledger safe."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse

from perfd import protocol
from perfd._compat import forward
from perfd._records.folder import Writer
from perfd._version import __version__
from perfd.accounting import Ledger
from perfd.accounting._incremental import Incremental
from perfd.accounting._summary.evidence import without_evidence
from perfd.accounting._summary.ranks import worst_first
from perfd.accounting.views import RunView
from perfd.devices import _pci
from perfd.devices.poller import Poller
from perfd.devices.rating import PeakResolver
from perfd.devices.readings import SIMULATED_DRIVER, NodeStatus
from perfd.devices.views import gpu_views
from perfd.metrics import exposition
from perfd.metrics.catalog import Scrape
from perfd.server import _notices, _record_routes, openapi, status_page
from perfd.server._read_guard import ONLY_RUNS, ReadGuard
from perfd.server._recorder import Recorder
from perfd.server._scheduler import CooperativeScheduler
from perfd.server.connections import LINK
from perfd.server.intake import read_body
from perfd.server.receiving import SNAPSHOT_RESULTS, Receiver
from perfd.server.replies import Asked, Ended, Health, Liveness, Receipt, Runs, as_json
from perfd.server.settings import Settings

__all__ = ["LIMITS", "SNAPSHOT_RESULTS", "App", "create_app"]

LIMITS = (
    *("body", "nesting", "name", "stages", "phases", "labels", "uuids", "evidence"),
    *("runs", "ranks", "memory"),
    *("connections", "headers", "pipelined", "slow_sender", "slow_reader", "buffers"),
)


class App(FastAPI):
    receiver: Receiver
    recorder: Recorder
    refusals: Counter[str]
    background: Callable[[], Coroutine[None, None, None]]  # runs for as long as the daemon serves


def _json(body: bytes, status: int = 200) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(body, status, headers, "application/json")


def create_app(
    settings: Settings,
    ledger: Ledger,
    resolver: PeakResolver,
    poller: Poller,
    clock: Callable[[], float],
    writer: Writer | None = None,
) -> App:
    # No /docs: that page loads its scripts from a CDN.
    app = App(
        title="perfd",
        version=__version__,
        description=openapi.DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.refusals, scheduler = Counter(dict.fromkeys(LIMITS, 0)), CooperativeScheduler()
    app.recorder = recorder = Recorder(ledger, scheduler, clock, settings.expire_after, writer)
    app.receiver = receiver = Receiver(
        settings, ledger, resolver, poller, clock, scheduler, app.refusals, recorder
    )
    gpu_trouble = _notices.GpuTrouble()

    def shown_node() -> NodeStatus:
        node = poller.status()
        return replace(node, gpus=(), xids=()) if settings.no_gpu_metrics else node

    gpus_on_the_bus = _pci.count_gpus()

    def expected_gpus() -> int | None:
        on_the_bus = 0 if poller.status().driver == SIMULATED_DRIVER else gpus_on_the_bus
        known = max(on_the_bus, len(resolver.gpus_in_use), len(poller.inventory))
        return None if settings.no_gpu_metrics else known

    def note_gpus() -> None:
        now = ledger.unix_time(clock())
        gpu_trouble.note(gpu_views(shown_node(), {}, now), now)

    app.background = partial(recorder.run, note_gpus)

    def notices_of(view: RunView, now: float) -> Iterator[_notices.Notice]:
        run, journal = ledger.runs.get(view.run), recorder.journal(view.run)
        restarts = [ledger.unix_time(at) for at in run.restarted_at] if run else []
        stages = list(journal.stages.values()) if journal else []
        return _notices.run_notices(view, restarts, stages, now)

    @app.post(
        protocol.SNAPSHOTS_PATH,
        response_model=Receipt,
        responses=openapi.SNAPSHOT_REFUSALS,
        openapi_extra=openapi.SNAPSHOT_OPERATION,
    )
    async def post_snapshot(request: Request) -> Response:
        """Receive one process's running totals, and return its run's figures."""
        body = await read_body(request)
        headers, link = dict(request.headers.raw), request.scope.get(LINK)
        own = request.scope.get("server")
        status, reply = await receiver.handle(request.client, headers, body, link, own)
        return _json(reply, status)

    @app.post(
        protocol.ENDINGS_PATH,
        response_model=Ended,
        responses=openapi.SNAPSHOT_REFUSALS,
        openapi_extra=openapi.ENDING_OPERATION,
    )
    async def post_ending(request: Request) -> Response:
        """Record that a command ended, and mark the runs that it stopped as cancelled or failed.

        It affects only the processes with that `tag`.
        """
        body = await read_body(request)
        status, reply = receiver.handle_ending(request.client, dict(request.headers.raw), body)
        return _json(reply, status)

    @app.post(protocol.STACKS_PATH, response_model=Asked, responses=openapi.STACKS_REFUSALS)
    async def post_stacks(
        request: Request,
        run: Annotated[str | None, Query(description="Ask only the run with this name.")] = None,
    ) -> Response:
        """Ask the ranks for their stacks. The answers appear in each run's `stacks`."""
        headers, own = dict(request.headers.raw), request.scope.get("server")
        status, reply = receiver.handle_stacks(request.client, headers, own, run)
        return _json(reply, status)

    @app.get(protocol.RUNS_PATH, response_model=Runs)
    async def get_runs(
        request: Request,
        tag: Annotated[
            str | None,
            Query(
                description="Return only runs with this tag. Their totals start at the first "
                "attempt that had the tag."
            ),
        ] = None,
        ranks: Annotated[bool, Query(description="Whether to list each run's ranks.")] = True,
        worst: Annotated[
            int | None,
            Query(ge=0, description="List at most this many of each run's ranks, worst first."),
        ] = None,
        history: Annotated[bool, Query(description="Whether to add the recent rates.")] = False,
        sources: Annotated[
            bool,
            Query(
                description="Whether to add `sources`, which `perfd top` uses to merge several "
                "daemons."
            ),
        ] = False,
        ended_within: Annotated[
            float | None,
            Query(ge=0, description="Leave out runs that ended more than this many seconds ago."),
        ] = None,
        run: Annotated[str | None, Query(description="Return only the run with this name.")] = None,
        notices: Annotated[bool, Query(description="Whether to add the notices.")] = False,
    ) -> Response:
        """List every run that this daemon knows, ordered by name, and its node's GPUs."""
        headers, own = dict(request.headers.raw), request.scope.get("server")
        refused = receiver.evidence_refusal(request.client, headers, own)

        def work() -> Incremental[Response]:
            now, node = clock(), NodeStatus() if ONLY_RUNS in request.scope else shown_node()
            views = yield from ledger.build_views(
                now, tag, with_ranks=ranks, ended_within=ended_within, only=run
            )
            if refused:
                views = [without_evidence(view, refused.detail) for view in views]
            if worst is not None:
                views = [replace(view, ranks=worst_first(view.ranks)[:worst]) for view in views]
            yield
            now = clock()
            unix_time = ledger.unix_time(now)
            gpus = gpu_views(node, {view.run: view.local_gpus for view in views}, unix_time)
            told = [each for view in views if notices for each in notices_of(view, unix_time)]
            told += gpu_trouble.notices(gpus if notices else (), unix_time)
            answer = Runs(
                runs=views,
                time=unix_time,
                simulated=node.driver == SIMULATED_DRIVER or any(view.simulated for view in views),
                gpus=gpus,
                nvml_problem=node.problem,
                limits=settings.limits,
                history={view.run: ledger.history(view.run, now) for view in views if history},
                sources={
                    view.run: ledger.sources(view.run, now, with_evidence=not refused)
                    for view in views
                    if sources
                },
                expired_evidence={} if refused or tag else ledger.expired_evidence(now),
                notices=tuple(_notices.worst_first(told)),
            )
            yield
            return _json(as_json(answer))

        return await scheduler.answer(request, work())

    def scrape(accept: str, accept_encoding: str) -> Incremental[Response]:
        views = yield from ledger.build_views(clock(), with_ranks=not settings.no_rank_metrics)
        views = [view for view in views if not view.provisional]
        counts = receiver.results, app.refusals, ledger.detector_errors
        data = Scrape(views, shown_node(), *counts, expected_gpus())
        body, headers = yield from exposition.negotiate(data, accept, accept_encoding)
        return Response(body, headers=headers)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics(request: Request) -> Response:
        """Return every metric, as Prometheus text or OpenMetrics, gzipped if you accept that."""
        accepted = [request.headers.get(name, "") for name in ("accept", "accept-encoding")]

        return await scheduler.answer(request, scrape(*accepted))

    @app.head(protocol.HEALTH_PATH, include_in_schema=False)
    @app.get(protocol.HEALTH_PATH, response_model=Health)
    async def get_health(request: Request) -> Response:
        """Return 200 for as long as the daemon serves, with or without GPUs."""
        node, refused = poller.status(), receiver.refusal(request.client, dict(request.headers.raw))
        health = Health(
            version=__version__,
            nvml_up=node.nvml_up,
            nvml_problem=node.problem,
            write_problem=refused.detail if refused else None,
        )
        return _json(as_json(health))

    @app.head(protocol.LIVENESS_PATH, include_in_schema=False)
    @app.get(protocol.LIVENESS_PATH, response_model=Liveness, responses=openapi.LIVENESS_FAILURE)
    async def get_liveness() -> Response:
        """Return 200, unless NVML worked earlier and has now been down for --nvml-down-limit.

        A container can lose its GPUs until it is created again, such as after `systemctl
        daemon-reload`. NVML is down when its calls fail or hang, or when no GPU answers. A node
        without GPUs passes, so a restart that does not help is not repeated. One lost GPU passes
        too, because a restart would not repair it.
        """
        seconds = poller.seconds_down()
        liveness = Liveness(nvml_down_seconds=seconds, nvml_problem=poller.status().problem)
        is_lost = seconds is not None and seconds >= settings.nvml_down_limit
        return _json(as_json(liveness), 503 if is_lost else 200)

    if settings.read_token is not None:
        app.add_middleware(ReadGuard, settings=settings)
    _record_routes.add_to(app, recorder, receiver)
    status_page.add_to(app)
    openapi.complete(app)
    return app


forward(__name__)
