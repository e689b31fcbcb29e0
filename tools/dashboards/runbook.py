"""What each alert means, and what to do. The runbook_url of an alert opens its panel here."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import text
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.text import TextMode

from tools.dashboards import panels
from tools.rules import runbook_panel

_MANUAL = Path(__file__).parents[2] / "docs/on-call.md"
_SECTION = re.compile(r"^### ((Perfd\w+).*?)\n\n(.*?)(?=^#|\Z)", re.MULTILINE | re.DOTALL)


def build() -> Dashboard:
    def panel(title: str, alert: str, body: str) -> text.Panel:
        without_links = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", body.strip())
        content = text.Panel().mode(TextMode.MARKDOWN).content(without_links)
        return content.id(runbook_panel(alert)).title(title).span(12).height(8)

    sections = _SECTION.findall(_MANUAL.read_text(encoding="utf-8"))
    return panels.page("runbook", "Runbook", __doc__, [], [panel(*each) for each in sections])
