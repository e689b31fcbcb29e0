"""Puts the page and the HTML report together from the files in `page/`. They share their views."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from perfd._records import Json

_SHARED_SCRIPTS = ("format.js", "elements.js", "chart.js", "run.js")


def text_of(name: str) -> str:
    return (resources.files("perfd.server") / "page" / name).read_text(encoding="utf-8")


def script(main: str) -> str:
    """Join the shared scripts and `main` into one module. An HTML file alone can import nothing."""
    return "\n".join(map(text_of, (*_SHARED_SCRIPTS, main)))


def standalone_report(report: Json, text: str) -> str:
    """Return one HTML file. It shows `text` where scripts are blocked, as in some CI servers."""
    code, style = script("report.js"), text_of("page.css")
    return Template(text_of("report.html")).substitute(
        script=code,
        script_hash=_hash(code),
        style=style,
        style_hash=_hash(style),
        text=html.escape(text),
        data=json.dumps(report).replace("<", "\\u003c"),  # so that no name can close its element
    )


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
