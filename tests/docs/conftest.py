import pytest

from tests.support.stubs import Stub


@pytest.fixture(autouse=True)
def no_daemon(monkeypatch, tmp_path):
    """A new user has no daemon and no records. A developer may have both."""
    with Stub("down") as nobody:
        monkeypatch.setenv("PERFD_URL", nobody.url)
        monkeypatch.setenv("PERFD_RECORDS", str(tmp_path / "records"))
        yield
