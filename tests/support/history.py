"""An hour of `perfd simulate --history`, with a daemon on each node and with a central one."""

import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import PERFD
from tests.support.remote_write import labels_of


@dataclass(frozen=True)
class History:
    path: Path

    def at(self, minute):
        """The Unix time of a minute of the script."""
        with self.path.open() as file:
            return int(file.readline().split()[-1]) + round(60 * minute)

    def series(self):
        """Pairs of labels and {Unix time: value}."""
        points = defaultdict(dict)
        for line in self.path.read_text().splitlines()[:-1]:
            selector, value, at = line.rsplit(" ", 2)
            points[selector][int(at)] = float(value)
        return [(labels_of(selector), each) for selector, each in points.items()]

    def name(self, job):
        return f"simulated-{job}-{time.strftime('%m%d-%H%M', time.gmtime(self.at(0)))}"


def write_histories(folder):
    layouts = {"per node": [], "central": ["--central"]}
    histories = {name: History(folder / f"{name}.om") for name in layouts}
    writers = [
        subprocess.Popen([*PERFD, "simulate", "--hours=1", f"--history={h.path}", *layouts[name]])
        for name, h in histories.items()
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    return histories
