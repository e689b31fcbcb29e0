"""From an HTTP request to a valid snapshot, or to the reason why it is none."""

import json

from fastapi import Request
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from perfd.protocol import Snapshot

MAX_BODY_BYTES = 64 * 1024

_SNAPSHOT = TypeAdapter(Snapshot)


class RequestError(Exception):
    def __init__(self, status: int, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.field = field


async def read_snapshot(request: Request) -> Snapshot:
    # A web page cannot send this type to another origin without asking first.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise RequestError(415, "Content-Type must be application/json")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise RequestError(413, f"the body must not exceed {MAX_BODY_BYTES} bytes")
    except ClientDisconnect:
        raise RequestError(400, "the body was cut off") from None
    return parse_snapshot(bytes(body))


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
    try:
        return _validate(body)
    except ValidationError as error:
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()[:5]]
    detail = "; ".join(f"{field or 'body'}: {message}" for field, message in faults)
    field = faults[0][0]
    raise RequestError(422 if field else 400, detail, field or None)
