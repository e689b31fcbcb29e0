"""Refuses requests without the read token. A route is guarded unless it is listed here."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from perfd import protocol
from perfd.server import access
from perfd.server.replies import Problem, as_json
from perfd.server.settings import Settings

_WITHOUT_DATA = (
    *(protocol.HEALTH_PATH, protocol.LIVENESS_PATH),
    *("/", "/page.css", "/page.js", "/openapi.json"),
)
_WRITES = (protocol.SNAPSHOTS_PATH, protocol.ENDINGS_PATH)  # the write rule guards these
OPEN_ROUTES = frozenset(
    [(method, path) for method in ("GET", "HEAD") for path in _WITHOUT_DATA]
    + [("POST", path) for path in _WRITES]
)


class ReadGuard:
    """ASGI middleware for a daemon that has a read token."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if (scope["method"], scope["path"]) not in OPEN_ROUTES:
            authorization = Headers(scope=scope).get("authorization", "")
            if refused := access.read_refusal(self._settings, authorization):
                body, headers = Problem(detail=refused.detail), {"WWW-Authenticate": "Bearer"}
                answer = Response(as_json(body), refused.status, headers, "application/json")
        await answer(scope, receive, send)
