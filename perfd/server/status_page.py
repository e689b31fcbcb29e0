"""Serves the page at `/`, which is three files from the package."""

from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import FastAPI, Response

from perfd.accounting.views import STATES

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    # Should a name ever be taken for markup, it could still run and load nothing.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _route(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files("perfd.server") / "page" / name).read_bytes()
    content = content.replace(b"@{states}", " ".join(STATES).encode())

    async def get_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return get_file


def add_to(app: FastAPI) -> None:
    for path, file in _FILES.items():
        app.get(path, include_in_schema=False)(_route(*file))
