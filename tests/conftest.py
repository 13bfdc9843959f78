import json
from types import SimpleNamespace

import pytest

from bnaudit import cli


@pytest.fixture
def bnaudit_command(capfd, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = cli.run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        parsed = json.loads(out, parse_constant=pytest.fail) if "--json" in arguments and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return run
