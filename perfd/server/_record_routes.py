"""Defines the routes that show the daemon's records."""

import json
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response

from perfd._records import Json
from perfd._records.launches import DID_NOT_END
from perfd._records.report import launch_report
from perfd._records.withholding import without_evidence
from perfd.protocol import RECORDS_PATH
from perfd.server._past_runs import NO_WRITER
from perfd.server._recorder import Recorder
from perfd.server.receiving import Receiver
from perfd.server.replies import Problem, Records, as_json

_JSON = "application/json"


def _is_continued(brief: Json, others: list[Json]) -> bool:
    """A daemon that restarts begins a new record of each live run, which has the totals too."""
    return brief["state"] == DID_NOT_END and any(
        other["run"] == brief["run"]
        and other["start_time"] < brief["update_time"] < other["update_time"]
        for other in others
    )


def add_to(app: FastAPI, recorder: Recorder, receiver: Receiver) -> None:
    @app.get(RECORDS_PATH, response_model=Records)
    async def get_records(
        run: Annotated[
            str | None, Query(description="Return only the runs with this name.")
        ] = None,
    ) -> Response:
        """List the daemon's current and past runs, in the short form of `perfd runs --json`.

        It works without --records too. The past runs take at most 8 MiB of the daemon's memory.
        """
        current, past = recorder.current(run), recorder.past.briefs(run)
        every = [*current, *past]
        past = [each for each in past if not _is_continued(each, every)]
        records = Records(current=current, past=past)
        return Response(as_json(records), media_type=_JSON)

    @app.get(
        RECORDS_PATH + "/{record_id}",
        response_model=dict[str, Any],
        responses={404: {"model": Problem, "description": "The daemon has no such record."}},
    )
    async def get_record(request: Request, record_id: str) -> Response:
        """Return one run's report, in the form of an entry of `runs` in `perfd report --json`.

        Only a client that may write gets its evidence.
        """
        if (record := recorder.record(record_id)) is None:
            problem = Problem(detail="this daemon has no such record. `perfd runs` may list it")
            return Response(as_json(problem), 404, media_type=_JSON)
        headers, own = dict(request.headers.raw), request.scope.get("server")
        if refused := receiver.evidence_refusal(request.client, headers, own):
            record = without_evidence(record, refused.detail)
        now = NO_WRITER if record_id in recorder.past else record["update_time"]
        return Response(json.dumps(launch_report([record], None, now)), media_type=_JSON)
