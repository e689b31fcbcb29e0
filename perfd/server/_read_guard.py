"""Refuses requests without the read token. A route is guarded unless it is listed here."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from perfd import protocol
from perfd.server import access
from perfd.server.replies import Problem, as_json
from perfd.server.settings import Settings

ONLY_RUNS = "perfd.only_runs"  # set in the scope of a request that may not see the node's GPUs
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
            request = Request(scope)
            authorization = request.headers.get("authorization", "")
            refused = access.read_refusal(self._settings, authorization)
            if refused and self._asks_for_its_own_runs(request, authorization):
                scope[ONLY_RUNS] = True
            elif refused:
                body, headers = Problem(detail=refused.detail), {"WWW-Authenticate": "Bearer"}
                answer = Response(as_json(body), refused.status, headers, "application/json")
        await answer(scope, receive, send)

    def _asks_for_its_own_runs(self, request: Request, authorization: str) -> bool:
        """`perfd run` reads its runs by their random tag. It must not need more than a trainer."""
        if request.scope["path"] != protocol.RUNS_PATH or not request.query_params.get("tag"):
            return False
        peer = request.client.host if request.client else "0.0.0.0"
        is_a_page = "origin" in request.headers
        return access.refusal(self._settings, peer, authorization, is_a_page=is_a_page) is None
