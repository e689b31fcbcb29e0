import pytest

from perfd.cli import main


@pytest.fixture
def perfd(capsys, monkeypatch, tmp_path):
    """Calls a command in this process. Its folder of records is `perfd.folder`."""

    class Command:
        folder = tmp_path / "state/perfd/runs"

        def __call__(self, *arguments):
            self.code = main(list(map(str, arguments)))
            self.out, self.err = capsys.readouterr()
            return self

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Command()
