"""The pytest plugin. Every pytest run loads this module, so it imports the rest only when a gate is used."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from bnaudit.gate.plugin.fixture import GateFixture


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("bnaudit", "batch-norm accuracy gate").addoption
    add("--bnaudit", action="store_true", help="also gate the paths and kernels in pyproject.toml")
    add("--bnaudit-update", action="store_true", help="write the baselines of the gates that run")
    add("--bnaudit-require", action="store_true", help="fail, and do not skip, where a path is unavailable")
    add("--bnaudit-require-all", action="store_true", help="fail a baseline gate that declines a case")
    add("--bnaudit-machine", metavar="NAME", help="use this kind of machine's baselines ($BNAUDIT_MACHINE)")
    add("--bnaudit-report", metavar="FILE", help="write the gates' results as one HTML page")
    add("--bnaudit-case", metavar="ID", default="", help="replay only this case of a baseline")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.bnaudit_case and config.option.bnaudit_update:
        raise pytest.UsageError("--bnaudit-case cannot go with --bnaudit-update, which runs every case")
    if not hasattr(config, "workerinput"):  # xdist's workers leave the summary to their controller
        config.pluginmanager.register(_Summary(config), "bnaudit-summary")


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.option.bnaudit:
        from bnaudit.gate.plugin import collection

        collection.enable(session.config)


@pytest.fixture
def bn_audit(request: pytest.FixtureRequest) -> "GateFixture":
    """Call `bn_audit(kernel_or_path_name, dtype="fp16")` to fail if its error has grown since the baseline.

    `pytest --bnaudit-update` writes the baseline.
    """
    from bnaudit.gate.plugin.fixture import GateFixture
    from bnaudit.gate.plugin.summary import results_of

    return GateFixture(request.node, results_of(request.node))


class _Summary:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self._reports: list[str] = []
        self._failed: list[str] = []
        self._lines: list[tuple[str, str]] = []
        self._page = _page(config, option.bnaudit_report) if option.bnaudit_report else None
        self._is_asked_for = any((option.bnaudit, option.bnaudit_update, option.bnaudit_require, self._page))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if results := getattr(report, "bnaudit", None):
            self._reports.append(results)
        if report.failed:
            self._failed.append(report.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failed.append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (self._reports or self._is_asked_for) and not session.config.option.collectonly:
            from bnaudit.gate.plugin.summary import conclude

            self._lines = conclude(session, self._reports, self._failed, self._page)

    def pytest_terminal_summary(self, terminalreporter: "TerminalReporter") -> None:
        if self._lines:
            terminalreporter.write_sep("=", "bnaudit")
        for line, colour in self._lines:
            terminalreporter.write_line(line, **({colour: True} if colour else {}))


def _page(config: pytest.Config, given: str) -> Path:
    from bnaudit.store.files import PAGE

    file = config.invocation_params.dir / os.path.expanduser(given)
    if PAGE.is_foreign(file):  # other trouble waits for the end, so that the gates still run
        raise pytest.UsageError(f"--bnaudit-report would replace {given}, which bnaudit did not write")
    return file
