"""Takes the docs' pictures of the page and of `perfd top`, under `perfd simulate`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.support.browser import browser, look
from tests.support.processes import PERFD, Simulator, environment

# From a checkpoint to a GPU that has overheated. The charts fill in real time.
FIRST_MINUTE, TOP_MINUTE, PAGE_MINUTE = 11, 15.3, 16.8
TERMINAL = (
    "<meta charset=utf-8><body style='margin:0;background:#16181d;color:#ddd'>"
    "<pre style='margin:14px;font:13px/1.25 \"DejaVu Sans Mono\",monospace'>{code}</pre>"
)


def in_a_terminal(*arguments):
    ours, theirs = os.openpty()
    env = environment(COLUMNS=80, TERM="xterm-256color", NO_COLOR="")
    chunks = []
    with subprocess.Popen([*PERFD, *arguments], stdout=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
    return b"".join(chunks).decode().replace("\r", "")


def save(driver, url, path, width, last):
    driver.get(url)
    look(driver, width, 100)
    time.sleep(1)
    script = "return document.querySelector(arguments[0]).getBoundingClientRect().bottom"
    look(driver, width, round(driver.execute_script(script, last)) + 12, scale=1.5)
    driver.save_screenshot(str(path))


def main(folder, scratch):
    simulator = Simulator(scratch / "log", "--skip", str(FIRST_MINUTE))
    driver = browser()
    try:
        time.sleep(60 * (TOP_MINUTE - FIRST_MINUTE))
        console = Console(width=80, record=True)
        shown = in_a_terminal("top", "--once", "--rows", "4", *simulator.nodes.values())
        console.print(Text.from_ansi(shown))
        page = console.export_html(theme=MONOKAI, inline_styles=True, code_format=TERMINAL)
        (scratch / "top.html").write_text(page, encoding="utf-8")
        save(driver, (scratch / "top.html").as_uri(), folder / "top.png", 660, "pre")
        time.sleep(60 * (PAGE_MINUTE - TOP_MINUTE))
        save(driver, f"http://{simulator.nodes['node-1']}/", folder / "page.png", 1100, ".rates")
    finally:
        driver.quit()
        simulator.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
