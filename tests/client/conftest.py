import time

import pytest

from perfd.client import Client
from perfd.client._session import Session


@pytest.fixture
def client(sim, monkeypatch):
    """A strict Client on the simulation's clock, past its warm-up, that sends nothing."""
    monkeypatch.setenv("PERFD_STRICT", "1")
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: sim.now)
        patch.setattr(Session, "_announce", lambda self: None)
        client = Client("job")
    monkeypatch.setattr(client._session, "_send_now", lambda: None)
    client.report(1, 10, 100)
    return client
