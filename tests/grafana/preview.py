"""Draws the dashboards on simulated data into PNG files: `make preview`. It needs Chromium.

@grafana/ui draws the panels. The state timelines, row titles and variables are imitations.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.dashboards import SCRAPE_SECONDS, WEB, Page
from tests.support.history import write_histories
from tests.support.prometheus import Prometheus

WIDTH, ROW_PIXELS = 1600, 38
HTML = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="preview.css">
<div id="page"></div><script>window.PAGE = {}</script><script src="preview.js"></script>"""
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
PRICE = "2"  # invented


def laid_out(board, is_open):
    """The panels and rows from top to bottom. The panels of an open row push the next rows down."""
    y, placed = 0, []
    for panel in board["panels"]:
        place = panel["gridPos"] if panel["type"] != "row" else {**panel["gridPos"], "y": y}
        placed.append({**panel, "gridPos": place, "collapsed": not is_open})
        inside = panel.get("panels", ()) if is_open else ()
        shift = place["y"] + 1 - min((each["gridPos"]["y"] for each in inside), default=0)
        for each in inside:
            placed.append(
                {**each, "gridPos": {**each["gridPos"], "y": each["gridPos"]["y"] + shift}}
            )
        y = max(each["gridPos"]["y"] + each["gridPos"]["h"] for each in placed)
    return placed, y


def variables_of(board, values):
    def shown(variable):
        value = values.get(variable["name"]) or variable.get("current", {}).get("text", "")
        return value if isinstance(value, str) else value[0]

    return [(each["label"], shown(each)) for each in board["templating"]["list"]]


def draw(page, values, is_open, scratch, picture):
    panels, rows = laid_out(page.board, is_open)
    dump = {**page.dump(panels), "variables": variables_of(page.board, values)}
    html = scratch / "page.html"
    html.write_text(HTML.format(json.dumps(dump).replace("<", "\\u003c")))
    flags = [f"--disable-{name}" for name in QUIET] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--window-size={WIDTH},{(rows + 5) * ROW_PIXELS}", f"--screenshot={picture}"]
    flags += ["--hide-scrollbars", "--no-first-run"]
    flags += ["--virtual-time-budget=5000", f"--user-data-dir={scratch}/profile"]
    command = ["chromium", "--headless", *flags, html.as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    print(picture)


def main(folder, scratch):
    folder.mkdir(parents=True, exist_ok=True)
    bundle = ["npx", "esbuild", "preview.jsx", "--bundle", f"--outdir={scratch}"]
    bundle += ["--log-level=error", "--define:global=window", "--loader:.ttf=empty"]
    subprocess.run(bundle, cwd=WEB, check=True)
    history = write_histories(scratch)["per node"]
    pretrain = {"run": "simulated-pretrain"}
    views = {  # those that end in "-open" have their rows open
        "fleet": ("fleet", 27, {"price": PRICE}),
        "fleet-open": ("fleet", 59, {"price": PRICE}),
        "run": ("run", 27, pretrain),
        "run-lost-node": ("run", 39, pretrain),
        "run-open": ("run", 59, pretrain),
        "run-finetune": ("run", 27, {"run": history.name("finetune")}),
        "run-adapter-open": ("run", 58, {"run": history.name("adapter")}),
        "node": ("node", 27, {"instance": "simulated-node-4"}),
    }
    with Prometheus(scratch) as prometheus:
        prometheus.load(history.series(), SCRAPE_SECONDS)
        for name, (board, minute, values) in views.items():
            page = Page(prometheus, board, history.at(minute), 60 * minute, "rules", **values)
            draw(page, values, name.endswith("-open"), scratch, folder.resolve() / f"{name}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
