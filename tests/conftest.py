import json
import sys
from types import SimpleNamespace

import pytest
from gate.project import Project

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


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's project, whose pytest runs share this process."""

    def forget_project_modules(snapshot):
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if module else "").startswith(str(pytester.path)):
                del sys.modules[name]

    # pytester would forget every module that a run imports, and torch's cannot be imported twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_project_modules)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # tests rewrite a file within one second
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("BNAUDIT_MACHINE", raising=False)
    return Project(pytester)
