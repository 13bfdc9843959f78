"""Carrying gates' results from tests to the end of a pytest session, across xdist's workers too."""

import json
from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest

from bnaudit.errors import InputError
from bnaudit.gate.compare import text
from bnaudit.gate.compare.comparison import FAILED, SAME, SKIPPED, UPDATED, Comparison
from bnaudit.results.regression import BETTER
from bnaudit.results.tally import grouped
from bnaudit.wording import abridged_list, printable

_RESULTS = pytest.StashKey[list[Comparison]]()
_SENT = pytest.StashKey[int]()
_COLOURS = {SAME: "green", BETTER: "green", UPDATED: "yellow", SKIPPED: "yellow"}


def results_of(item: pytest.Item) -> list[Comparison]:
    """A new list, whose contents will go into the item's reports."""
    if not item.config.pluginmanager.has_plugin("bnaudit-sender"):
        item.config.pluginmanager.register(_Sender(), "bnaudit-sender")
    item.stash[_RESULTS], item.stash[_SENT] = [], 0
    return item.stash[_RESULTS]


class _Sender:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (results := item.stash.get(_RESULTS, None)) is None:
            return report
        if report.when == "call" and report.passed:
            # Only now, so that one unavailable path does not keep a test's later gates from running.
            if reasons := [f"{result.title}: {result.skipped}" for result in results if result.skipped]:
                report.outcome = "skipped"
                report.longrepr = (
                    str(item.path),
                    (item.location[1] or 0) + 1,
                    f"Skipped: {'; '.join(reasons)}",
                )
            if not results:
                results.append(Comparison("bn_audit", "", item.nodeid, skipped="the test never called it"))
        if fresh := results[item.stash[_SENT] :]:
            item.stash[_SENT] = len(results)
            properties = [pair for result in fresh for pair in _properties(result)]
            item.user_properties.extend(properties)
            report.user_properties.extend(properties)
            # Text alone: a value that xdist cannot serialise takes its worker down.
            vars(report)["bnaudit"] = json.dumps([result.to_json() for result in fresh])
        return report


def _properties(result: Comparison) -> list[tuple[str, str]]:
    """The figures for JUnit XML."""
    figures = {
        "status": result.status,
        "compared": result.compared,
        **result.counts,
        "coverage": result.coverage.text if result.coverage.measured else None,
        "known_losses": result.known_losses,
        "baseline_worst_ratio": result.old_ratio,
        "worst_ratio": result.new_ratio,
    }
    prefix = ".".join(filter(None, ("bnaudit", result.path, result.dtype)))
    return [(f"{prefix}.{name}", str(value)) for name, value in figures.items() if value is not None]


def _received(reports: list[str]) -> list[Comparison]:
    results = [
        result for report in reports for result in msgspec.convert(json.loads(report), list[Comparison])
    ]
    results.sort(key=lambda result: result.where)
    # Workers cannot see each other's writes.
    for file, writers in grouped([r for r in results if r.written], lambda r: r.baseline).items():
        if len(tests := sorted({writer.where for writer in writers})) > 1:
            problem = f"{' and '.join(tests)} wrote the same file; give each gate its own name"
            results.append(Comparison(file, "", problem=problem))
    return results


def _pytests_problems(session: pytest.Session, failed: list[str], results: list[Comparison]) -> list[str]:
    """Why pytest fails, beyond the gates' own results. The page must not say otherwise than it does."""
    if session.exitstatus == pytest.ExitCode.OK:
        return []
    told = {result.where for result in results if result.fails}
    if others := [name for name in dict.fromkeys(failed) if name not in told]:
        return [f"pytest reports a failure or an error in {abridged_list(others)}"]
    return [] if told else [f"pytest ended with status {int(session.exitstatus)}"]


def conclude(
    session: pytest.Session, reports: list[str], failed_nodes: list[str], page: Path | None
) -> list[tuple[str, str]]:
    """Write the page, if one was asked for, and return the summary's lines, each with its colour."""
    results, lines = _received(reports), []
    for where, group in grouped(results, lambda result: result.where).items():
        lines += [(printable(where), "")] if where else []
        for result in group:
            colour = "red" if result.written and result.wrong else _COLOURS.get(result.status, "red")
            lines.append((f"  {result.status:<8} {text.headline(result)}", colour))
            lines += [(f"    {line}", "") for line in text.summary_details(result)]
    if not results:
        lines.append(
            (
                "No gate ran. Use the bn_audit fixture, or pass --bnaudit for those in pyproject.toml.",
                "yellow",
            )
        )
    failed = any(result.status == FAILED and not result.where for result in results)
    if page:
        from bnaudit.gate.compare.documents import write_html

        try:
            write_html(page, results, "Accuracy gate", _pytests_problems(session, failed_nodes, results))
            lines.append((f"Report: {page}", ""))
        except InputError as error:
            lines.append((str(error), "red"))
            failed = True
    if failed and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return lines
