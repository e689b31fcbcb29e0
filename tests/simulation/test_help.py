"""`perfd simulate --help` lists the script."""

import re
import sys

from perfd.simulation import script
from perfd.simulation.cluster import Cluster
from tests.support.processes import PERFD, run


def test_the_help_lists_the_scenes_that_an_hour_plays_in_their_order():
    cluster, played = Cluster(3, 60, central=False), []
    script.play(cluster, 0, played.append)
    cluster.timeline.run_until(script.PERIOD_SECONDS - 1)
    assert played.pop(0).text == "pretrain starts"  # only in the first hour

    _, listing = run([*PERFD, "simulate", "--help"]).stdout.split("with 4 nodes:\n")
    listed = [" ".join(entry.split()) for entry in re.split(r"\n(?=  \d)", listing)]
    assert listed == [f"{scene.minute:g} {scene.text}" for scene in played]


def test_the_help_works_without_the_daemons_dependencies():
    code = "import sys; sys.modules['pynvml'] = None; from perfd.cli import main; sys.exit(main())"
    result = run([sys.executable, "-c", code, "simulate", "--help"])
    assert (result.returncode, result.stderr) == (0, "")
    assert "--skip MINUTES" in result.stdout
