import sys

import pytest
from gate.project import Project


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
