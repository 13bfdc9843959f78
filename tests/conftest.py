import json
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from gate.project import Project

from bnaudit import cli
from bnaudit.executor.in_process import InProcess
from bnaudit.paths import resolve
from bnaudit.paths.importing import forgetting_imports


class NoWorkers(InProcess):
    def __init__(self, sources, *_):
        super().__init__([resolve(source) for source in sources])

    def start(self):
        pass


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs kernels here, for tests that are not about workers. Each worker takes seconds to import torch."""
    monkeypatch.setattr("bnaudit.executor.WorkerPool", NoWorkers)
    with forgetting_imports():
        yield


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


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def run_script(one_thread, monkeypatch):
    """The exit status of a finding's script."""

    def run(file, *arguments):
        monkeypatch.setattr("sys.argv", [str(file), *arguments])
        assert not re.search(r"^(import|from) bnaudit", file.read_text(), re.MULTILINE)
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(file), run_name="__main__")
        return ended.value.code

    return run
