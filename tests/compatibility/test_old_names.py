"""Programs that were written against the names of commit 81f5a2f."""

import importlib
import json
import re
from operator import attrgetter
from pathlib import Path

import pytest
from pytest import approx

from tests.support.processes import ROOT, run_python
from tests.support.snapshots import snapshot

LINES = Path(__file__).with_name("names-81f5a2f.txt").read_text().splitlines()[1:]
NAMES = {module: names for module, *names in map(str.split, LINES)}
NEEDS = {"perfd.integrations.paddlenlp"}  # tests/trainers imports it, beside Paddle


@pytest.mark.parametrize("module", sorted(NAMES.keys() - NEEDS))
def test_every_released_name_is_at_its_old_path(module):
    imported, missing = importlib.import_module(module), []
    for name in NAMES[module]:
        try:
            attrgetter(name)(imported)
        except AttributeError:
            missing.append(name)
    assert missing == []


@pytest.mark.parametrize(
    "statement",
    [
        "from perfd.accounting.spans import *; Span, Window",
        "from perfd.devices.rating import *; Rater, Rating",
        "from perfd.accounting.findings import *; causes",
        "from perfd.accounting.pace import Pace; Pace(least_fall=0.5).add(1, 1)",
        "import perfd.accounting; perfd.accounting.figures.view_of",
        "from perfd.accounting import figures; figures.viewing",
        "from perfd.server.turns import GatheringSelector; GatheringSelector().close()",
    ],
)
def test_an_old_path_may_be_a_programs_first_import(statement):
    assert run_python(statement).stderr == ""


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        from perfd.accounting.spans import Spam  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import perfd.accounting.spam  # noqa: F401


def test_an_old_program_gets_its_figures():
    from perfd.accounting.attempts import Member
    from perfd.accounting.figures import TOO_EARLY, view_of, with_new_counters
    from perfd.accounting.hangs import hung_ranks
    from perfd.accounting.roster import roster_of
    from perfd.accounting.run import Run
    from perfd.accounting.slices import at_once
    from perfd.accounting.stragglers import stragglers
    from perfd.accounting.times import Times

    from perfd.accounting import Ledger, Limits, findings
    from perfd.devices.rating import Rater
    from perfd.devices.readings import NodeStatus
    from perfd.metrics.catalog import Scrape
    from perfd.metrics.exposition import families, render
    from perfd.server.intake import parse_snapshot

    sent = parse_snapshot(json.dumps(snapshot("job", 10)).encode())
    ledger, rating = Ledger(Limits(), 0), Rater({}, "").rate(sent, ())
    ledger.ingest(sent, rating=rating, now=20)
    (view,) = at_once(ledger.viewing(20, reuse=True))
    assert view.mfu_ratio == ledger.recent_view("job", 20).mfu_ratio == approx(0.4)
    scrape = Scrape([view], NodeStatus(), {})
    assert b"".join(families(scrape)) == render(scrape)

    run, member = Run("job", 0, Limits()), Member(sent, rating=rating, limits=Limits(), now=20)
    run.admit(member)
    run.hear(member=member)
    roster = roster_of(run, 20)
    assert (roster.speakers, member.heard_at, member.rating) == ([member], 20, rating)
    assert view_of(run, 20, 0).trained_tokens == 11 * 4096
    assert at_once(with_new_counters(run, view, 20, with_ranks=True)).ranks[0].step == 11
    assert findings.causes(roster, 20) == hung_ranks(roster, 20) == []
    assert list(stragglers([member])) == [[], [], []]
    assert findings.implausible_mfu(2)[0].kind == "implausible_mfu"
    assert TOO_EARLY.startswith("No whole step")
    assert Times(1, 2)._replace(eval=4).since_warmup == 7


def test_an_old_program_may_call_the_receiver():
    from perfd.accounting import Ledger, Limits
    from perfd.devices.poller import Poller
    from perfd.devices.rating import Rater
    from perfd.server.app import create_app
    from perfd.server.settings import Settings

    poller = Poller(lambda: ("driver", ()), 2, float)
    parts = {"rater": Rater({}, ""), "poller": poller, "clock": float}
    receive = create_app(Settings(), Ledger(Limits(), 0), **parts).receiver.receive
    peer, headers = ("127.0.0.1", 1), {b"content-type": b"application/json"}
    status, reply = receive(peer, headers, json.dumps(snapshot("job", 10)).encode())
    assert (status, json.loads(reply)["figures"]["mfu_ratio"]) == (200, approx(0.4))
    assert receive(peer, headers, b"{}")[0] == 422


def test_perfd_itself_uses_no_old_path():
    from perfd._compat import _MOVED

    old = re.compile("|".join(rf"{re.escape(path)}\b" for path in _MOVED))
    files = [path for path in (ROOT / "perfd").rglob("*.py") if path.name != "_compat.py"]
    assert [path for path in files if old.search(path.read_text())] == []
