import json

import pytest

from sdgraph.cli import main


class Command:
    """Calls `main` in this process, and holds it to the form of a success or of a failure."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return self.capsys.readouterr().out

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status), parse_constant=pytest.fail)

    def error(self, *arguments):
        assert main(list(map(str, arguments))) == 1
        out, err = self.capsys.readouterr()
        assert not out and err.startswith("sdgraph: error: ") and err.count("\n") == 1
        return err


@pytest.fixture
def sdgraph(capsys, tmp_path, monkeypatch):
    """The command, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
