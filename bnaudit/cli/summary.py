"""A run on one screen, and its exit status."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import typer
from rich.table import Table
from rich.text import Text

from bnaudit import paths as registry
from bnaudit import store
from bnaudit.cli import terminal
from bnaudit.cli.terminal import say, text
from bnaudit.errors import EXIT_GATE_FAILED, NothingMeasuredError
from bnaudit.recipe import RANGES
from bnaudit.report import write_report
from bnaudit.report.cells import Cell
from bnaudit.results import Finding, Result, RunData, Tally
from bnaudit.results.strictness import Strictness
from bnaudit.results.summary import grouped
from bnaudit.wording import counted, gist

_MOST_ROWS = 12
_MOST_FINDINGS = 4
_LEGEND = (
    "Bits lost: up to 5 is sound; 12! is off by over 1%; (12) is too small to see; extreme does not count."
)


def conclude(
    run: RunData,
    folder: Path,
    as_json: bool,
    strictness: Strictness | None = None,
) -> None:
    """Write the report, print the run, and end as its result demands."""
    write_report([run], folder / store.REPORT)
    if as_json:
        terminal.print_json(run.summary())
    else:
        _print_summary(run, folder)
    if run.shard is None and all(m.verdict == "unsupported" for m in run.measurements):
        raise NothingMeasuredError(
            f"nothing could be measured: {run.results[0].path}: {run.results[0].reason}"
        )
    if strictness and (failures := strictness.failures(run)):
        for line in failures:
            say("--strict failed: ", line, stderr=True)
        raise typer.Exit(EXIT_GATE_FAILED)


def _bits(tally: Tally | None) -> str:
    loss = Cell.of(tally)
    return loss.label(1) if loss else "-"


def _verdict(result: Result, suffix: str = "") -> Text:
    return terminal.verdict(
        result.verdict, "*" * (not result.coverage.is_full and bool(result.cases)) + suffix
    )


def _print_scopes(results: list[Result]) -> None:
    """Say what each starred verdict leaves out. The user's own choices hold for all, and come once."""
    partial = [r for r in results if r.cases and not r.coverage.is_full]
    for gaps, group in grouped(
        (r for r in partial if r.coverage.gaps), lambda r: (r.path, r.coverage.gaps)
    ).items():
        if len(group) == 1 or len(results) <= _MOST_ROWS:
            for r in group:
                say(text(f"* {r.target}: {r.describe()}", "yellow"))
        else:
            say(text(f"* {gaps[0]}: {'; '.join(gaps[1])}", "yellow"))
    if partial and not all(r.coverage.gaps for r in partial):
        say(text(f"* {'; '.join(partial[0].coverage.narrowed)}", "yellow"))


def _by_range(results: list[Result]) -> Table:
    table = terminal.table("path", "dtype", "params", "verdict", *RANGES, right_from=4)
    for r in results:
        tallies = [r.by_range.get(name) for name in RANGES]
        cells = [text(_bits(t), terminal.VERDICT_STYLES.get(t.verdict, "") if t else "") for t in tallies]
        table.add_row(text(r.path), r.dtype, r.params, _verdict(r), *cells)
    return table


def _by_dtype(results: list[Result]) -> Table:
    kinds = list(dict.fromkeys(r.target._replace(path="") for r in results))
    cells = {r.target: _verdict(r, f" {_bits(r.total)}") for r in results}
    names = (f"{kind.dtype} cast" if kind.chosen_params == "cast" else kind.dtype for kind in kinds)
    table = terminal.table("path", *names)
    for path in dict.fromkeys(r.path for r in results):
        table.add_row(text(path), *(cells.get(kind._replace(path=path), "-") for kind in kinds))
    return table


def _print_finding(finding: Finding) -> None:
    loss = Cell.found(finding)
    size = (
        f", {loss.figure(0)} bits lost"
        if loss.has_figure
        else ", NaN or inf at worst"
        if loss.non_finite
        else ""
    )
    where = f" in {finding.output}" if finding.output else ""
    say(
        text(f"{finding.id:<4}", "bold"),
        terminal.verdict(finding.verdict),
        f" {finding.target}: {finding.cause}{where}{size}",
    )
    detail = (
        gist(finding.smallest.reason, 200)
        if finding.verdict == "crashed"
        else finding.smallest.recipe.describe()
    )
    say(text(f"    smallest input: {detail}" if finding.verdict != "crashed" else f"    {detail}", "dim"))
    if finding.verdict == "crashed":
        say(text(f"    {finding.remedy}", "dim"))


def _print_findings(findings: tuple[Finding, ...]) -> None:
    # The worst of each cause first, so that one fault in many dtypes does not fill the screen.
    distinct = {finding.cause: finding for finding in reversed(findings)}.values()
    ranked = sorted(findings, key=lambda finding: finding not in distinct)[:_MOST_FINDINGS]
    for finding in sorted(ranked, key=findings.index):
        _print_finding(finding)
    if len(findings) > _MOST_FINDINGS:
        say(text(f"    and {len(findings) - _MOST_FINDINGS} more in the report", "dim"))


def _families(names: Collection[str]) -> str:
    """Many paths in few words: cudnn.* for all that start so."""
    families = defaultdict(list)
    for name in dict.fromkeys(names):
        families[".".join(name.split(".")[: 2 if name.startswith("torch.") else 1])].append(name)
    known = registry.registered()
    return ", ".join(
        f"{family}.*"
        if len(members) == sum(name.startswith(f"{family}.") for name in known) > 1
        else ", ".join(members)
        for family, members in families.items()
    )


def _print_unmeasured(run: RunData) -> None:
    measured = {(r.path, r.dtype) for r in run.results if any(tally.cases for tally in r.by_range.values())}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for r in run.results:
        if (r.path, r.dtype) not in measured and not any(path == r.path for path, _ in measured):
            groups[r.verdict, r.reason].append(r.path)
        elif (r.path, r.dtype) not in measured:
            groups[r.verdict, r.reason].append(f"{r.path} {r.dtype}")
        elif r.coverage.undeclared and not r.cases:  # with one kind of parameters, it declined everything
            groups[r.verdict, r.reason].append(str(r.target))
    for (verdict, reason), names in groups.items():
        say(terminal.verdict(verdict), f" {_families(names)}: {gist(reason)}")
    present = {path.name for path in run.paths}
    on_request = [name for name, path in registry.registered().items() if path.on_request]
    if (
        on_request
        and present >= {path.name for path in registry.matching([])}
        and present.isdisjoint(on_request)
    ):
        say(text(f"Not run unless --path names them ('*' for all): {_families(on_request)}", "dim"))


def _print_summary(run: RunData, folder: Path) -> None:
    machines = "; ".join(
        dict.fromkeys(
            f"torch {e['torch']} on {e.get('gpu') or e.get('cpu')}"
            for e in run.environments.values()
            if "torch" in e
        )
    )
    tried = [m for group in run.by_target.values() for m in group]
    cases = counted(sum(not m.is_declined for m in tried), "measurement")
    shard = f", shard {run.shard[0]}/{run.shard[1]}" if run.shard else ""
    say(Text(f"{cases} in {run.seconds:.0f} s{shard}", "bold"), f" ({machines})" if machines else "")
    if shown := [r for r in run.results if any(tally.cases for tally in r.by_range.values())]:
        terminal.console().print(_by_range(shown) if len(shown) <= _MOST_ROWS else _by_dtype(shown))
        _print_scopes(shown)
        say(text(_LEGEND, "dim"))
    _print_findings(run.findings)
    _print_unmeasured(run)
    for remark in run.remarks:
        say(text(remark, "yellow"))
    if run.spot_check.cases:
        say(text(f"Spot check: {run.spot_check.describe()}.", "dim"))
    say("Report: ", text(folder / store.REPORT, "bold"))
