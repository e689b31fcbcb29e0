"""Serves the page at `/`, with its script and its style. It loads nothing from elsewhere."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Response

from perfd.server._page_files import script, text_of

_HEADERS = {
    # Should a name ever be taken for markup, it could still run and load nothing.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _route(content: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def get_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return get_file


def add_to(app: FastAPI) -> None:
    files = {
        "/": (text_of("index.html"), "text/html"),
        "/page.css": (text_of("page.css"), "text/css"),
        "/page.js": (script("page.js"), "text/javascript"),
    }
    for path, file in files.items():
        app.get(path, include_in_schema=False)(_route(*file))
