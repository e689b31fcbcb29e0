"""Reads a snapshot or an ending from a request, or says what is wrong with it."""

import contextlib
import json
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from perfd.protocol import MAX_BODY_BYTES as MAX_BODY_BYTES
from perfd.protocol import Ending, Snapshot

MAX_NESTING = 200  # which is that of pydantic's parser

_LIMITS_OF_LISTS = {
    "stages": "stages",
    "phases": "phases",
    "labels": "labels",
    "stacks": "evidence",
    "failure": "evidence",
}
_SNAPSHOT = TypeAdapter(Snapshot)
_ENDING = TypeAdapter(Ending)
_Body = TypeVar("_Body")


class RequestError(Exception):
    def __init__(
        self, status: int, detail: str, field: str | None = None, limit: str | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.field = field
        self.limit = limit


def check_type(content_type: bytes) -> None:
    """A web page cannot send this type to another origin without asking first."""
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise RequestError(415, "Content-Type must be application/json")


async def read_body(request: Request) -> bytes:
    """Or as much as shows that it is too large, or as came before the sender hung up."""
    if float(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return bytes(MAX_BODY_BYTES + 1)
    body = bytearray()
    with contextlib.suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    return bytes(body)


async def read_snapshot(request: Request) -> Snapshot:
    check_type(request.headers.get("content-type", "").encode("latin-1"))
    return parse_snapshot(await read_body(request))


def _validate(body: bytes) -> Snapshot:
    try:
        return _SNAPSHOT.validate_json(body)
    except ValidationError as error:
        if not any(e["type"] == "float_type" and type(e["input"]) is int for e in error.errors()):
            raise
    # Older pydantic takes no integer beyond 64 bits as a float. FLOPs get there within hours.
    fields = json.loads(body, parse_int=lambda text: float(text) if len(text) > 18 else int(text))
    return _SNAPSHOT.validate_json(json.dumps(fields))


def parse_snapshot(body: bytes) -> Snapshot:
    return _parse(body, _validate)


def parse_ending(body: bytes) -> Ending:
    return _parse(body, _ENDING.validate_json)


def _parse(body: bytes, validate: Callable[[bytes], _Body]) -> _Body:
    if len(body) > MAX_BODY_BYTES:
        raise RequestError(413, f"the body must not exceed {MAX_BODY_BYTES} bytes", limit="body")
    try:
        return validate(body)
    except ValidationError as error:
        errors = error.errors(include_input=False)[:5]
    faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in errors]
    detail = "; ".join(f"{field or 'body'}: {message}" for field, message in faults)
    field, limit = faults[0][0], None
    if "recursion limit" in faults[0][1]:
        detail, limit = f"body: must not be nested more than {MAX_NESTING} deep", "nesting"
    elif errors[0]["type"] == "string_too_long":
        limit = "name"
    elif errors[0]["type"] == "too_long":
        part = field.partition(".")[0]
        limit = _LIMITS_OF_LISTS.get(part, "uuids")
    raise RequestError(422 if field else 400, detail, field or None, limit)
