import pytest

import perfd
from perfd.client._session import Session
from perfd.integrations._torch import watching
from tests.integrations.conftest import either_path, finished  # noqa: F401


@pytest.fixture
def result(finished, monkeypatch, caplog):  # noqa: F811
    """For a loop in this process. Call it to finish the run, and get the daemon's view of it."""
    monkeypatch.setattr(Session, "has_own_client", False)

    def finish(warnings=0):
        perfd.client.finish()
        logged = [record.getMessage() for record in caplog.records if record.name == "perfd"]
        assert len(logged) == warnings, logged
        return finished()

    yield finish
    if watching.loop:
        watching.loop.end()
