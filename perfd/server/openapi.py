"""Adds the parts of the OpenAPI description that FastAPI cannot derive from the routes."""

import json
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

from perfd.protocol import Ending, Snapshot
from perfd.server._read_guard import OPEN_ROUTES
from perfd.server.replies import Liveness, Problem

DESCRIPTION = """\
A trainer posts snapshots of its **running totals** from a background thread. It posts one at the
start, one every `interval_seconds` even if it has made no progress, and a last one with its final
`status`. A lost, repeated or reordered snapshot does no harm, so never queue one or wait for one.

1. At start, pick a random `client_id` and note a monotonic clock.
2. After each step, add its work to `total`, and note `step` and the time.
3. The first step is warm-up. At its end, set `timed` to zeros. After each later step, add its
   work to `timed` as well, and set `timed.seconds` to the time from the end of warm-up to the end
   of this step (not to the time of sending).
4. In each snapshot, raise `sequence`, and fill in `age_seconds` and `seconds_since_report`.

MFU needs `flops` and a peak: `peak_tflops`, or a `device_name` that the daemon knows. Every rank
posts for itself under the same `run`, with its `rank` and `world_size`. The live rates need two
snapshots with a step between them.

## Access

Send a token as `Authorization: Bearer TOKEN`. Without --token, only loopback and --allow-from may
write, and only without an `Origin` header. The daemon ignores forwarding headers.

With --read-token, a read needs that token or --token, also on loopback. The health checks, this
description and the page's files need neither. A client that may write can also read
`/api/v1/runs?tag=T` without one, but gets no GPUs then. So `perfd run` needs no read token.

## Limits

The daemon refuses a request that exceeds a limit. The reply's `limit` names it, and
`perfd_refusals_total` counts it. Existing runs and connections go on.

| `limit` | At most | Status |
|---|---|---|
| `body` | 64 KiB. A usual snapshot has 2 to 4 KiB | 413 |
| `nesting` | 200 levels of JSON | 400 |
| `name` | 256 characters in any string | 422 |
| `phases` | 16 named phases, and the times of 16 single steps | 422 |
| `labels` | 21: 16 of the user's, and those that the client finds | 422 |
| `stages`, `uuids` | 16 stages, and 64 GPUs | 422 |
| `evidence` | 4 threads of 64 frames, and 16 process groups | 422 |
| `runs`, `ranks`, `memory` | --max-runs, --max-ranks and --max-memory | 429 |
| `connections` | --max-connections that write, or 128 fewer than `ulimit -n` | 429 |
| `headers` | 100, of 16 KiB in all | 431 |
| `pipelined` | 16 requests that wait on one connection | 429 |
| `slow_sender` | 10 s for a request to arrive, with any TLS handshake | 408 |
| `slow_reader` | 60 s for a reply to be read | None |
| `buffers` | 64 MiB of unfinished requests and unread replies, beside the largest | 429 |

- Runs and ranks count until they expire. A restarted rank replaces its ended or silent process.
- Beyond `connections`, 32 more are left for readers.
- From `connections` down, a refusal also closes the connection. A sender that is still writing, or
  is in its TLS handshake, may get no reply.
- A connection is closed after 75 s without a request, or 10 s before its first. A paused rank's
  stays open for --pause-limit.
- A run keeps its latest 256 attempts and 128 tags. It merges the totals of older attempts.
"""

# Eleven steps of half a second on one H100, at an MFU of 0.4.
EXAMPLE = {
    "run": "llama-8b",
    "client_id": "5f0c2a9e41d7",
    "sequence": 3,
    "age_seconds": 6.0,
    "rank": 0,
    "world_size": 1,
    "device_name": "NVIDIA H100 80GB HBM3",
    "step": 11,
    "seconds_since_report": 0.25,
    "total": {"tokens": 45056, "flops": 2.17668e15},
    "timed": {"tokens": 40960, "flops": 1.9788e15, "seconds": 5.0, "steps": 10},
}


def _write_operation(schema: str, example: dict[str, Any]) -> dict[str, Any]:
    content = {"schema": {"$ref": f"#/components/schemas/{schema}"}, "example": example}
    return {
        "requestBody": {"required": True, "content": {"application/json": content}},
        "security": [{}, {"token": []}],
    }


SNAPSHOT_OPERATION = _write_operation("Snapshot", EXAMPLE)
ENDING_OPERATION = _write_operation(
    "Ending", {"tag": "9c41d7e05f2a6b38", "exit_code": 143, "seconds_since_cancel": 1.5}
)

SNAPSHOT_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        400: "The body is not JSON.",
        401: "The daemon has a token, and the request does not have that token.",
        403: "The daemon has no token, and the sender may not write. The sender is a web page, or "
        "its address is neither loopback nor in --allow-from.",
        408: "The request arrived too slowly.",
        413: "The body is too large.",
        415: "The Content-Type is not application/json.",
        422: "A field is wrong. Nothing was changed.",
        429: "The daemon is at its limit of runs, ranks, connections or memory. Try again later.",
        431: "The headers are too large.",
    }.items()
}


STACKS_REFUSALS: dict[int | str, dict[str, Any]] = {
    401: SNAPSHOT_REFUSALS[401],
    403: {
        "model": Problem,
        "description": "The sender may not read evidence, or the daemon has evidence turned off.",
    },
}

LIVENESS_FAILURE: dict[int | str, dict[str, Any]] = {
    503: {
        "model": Liveness,
        "description": "NVML worked earlier, and has now been down for too long. Restart the "
        "daemon.",
    }
}

_READ_REFUSAL = {
    "description": "The daemon has a read token, and the request has neither the read token nor "
    "the write token.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


def complete(app: FastAPI) -> None:
    """Add the token, and the schemas of the bodies that the routes read by themselves."""
    derive = app.openapi

    def openapi() -> dict[str, Any]:
        document = derive()
        schema = TypeAdapter(Snapshot).json_schema(ref_template="#/components/schemas/{model}")
        components = document["components"]
        components["schemas"].update(schema.pop("$defs"), Snapshot=schema)
        components["schemas"]["Ending"] = TypeAdapter(Ending).json_schema()
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        _mark_guarded_routes(document)
        _drop_unused_schemas(document)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _mark_guarded_routes(document: dict[str, Any]) -> None:
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if (method.upper(), path) not in OPEN_ROUTES:
                operation["security"] = [{}, {"token": []}]
                operation["responses"].setdefault("401", _READ_REFUSAL)


def _drop_unused_schemas(document: dict[str, Any]) -> None:
    """Remove the internal types that pydantic lists even though no field refers to them."""
    schemas = document["components"]["schemas"]
    while unused := [name for name in schemas if f'/schemas/{name}"' not in json.dumps(document)]:
        for name in unused:
            del schemas[name]
