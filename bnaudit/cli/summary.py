"""A run on one screen, and its exit status."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import typer
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bnaudit import paths as registry
from bnaudit import store
from bnaudit.cases.recipe import RANGES
from bnaudit.cli import terminal
from bnaudit.cli.terminal import say, text
from bnaudit.errors import EXIT_GATE_FAILED, EXIT_OF_OUTCOME, NothingMeasuredError
from bnaudit.norms.ops import OPS
from bnaudit.report import grades, stress, write_report
from bnaudit.report.answer import Answer
from bnaudit.report.causes import CauseGroup, cause_groups, worst_causes
from bnaudit.report.cells import Cell
from bnaudit.report.overview import layers_of
from bnaudit.results import Result, RunData, Tally
from bnaudit.results.pass_or_fail import Outcome
from bnaudit.results.root_causes import SAME_AS_TORCH
from bnaudit.results.summary import summary_of
from bnaudit.results.tally import grouped
from bnaudit.wording import counted, gist, joined, relative

_MOST_ROWS = 6
_MOST_CAUSES = 3


def conclude(run: RunData, folder: Path, as_json: bool, *, exit_zero: bool = False) -> None:
    """Write the report, print the run, and end as its result demands."""
    write_report([run], folder / store.REPORT)
    if as_json:
        terminal.print_json(summary_of(run))
    else:
        _print_summary(run, folder)
    if run.shard is not None:
        return
    if all(m.verdict == "unsupported" for m in run.measurements):
        raise NothingMeasuredError(
            f"nothing could be measured: {run.results[0].path}: {run.results[0].reason}"
        )
    outcome = Outcome(run)
    if not (run.strictness or run.has_kernel) or outcome.word == "pass":
        return
    for objection in outcome.objections:
        label = "--strict failed" if run.strictness else objection.outcome.upper()
        say(f"{label}: ", objection.text, stderr=True)
    if not exit_zero:
        raise typer.Exit(EXIT_GATE_FAILED if run.strictness else EXIT_OF_OUTCOME[outcome.word])


def _loss(tally: Tally | None) -> Text:
    loss = Cell.of(tally)
    return text(loss.label(), terminal.VERDICT_STYLES[loss.verdict]) if loss else text("-")


def _verdict(result: Result) -> Text:
    return terminal.verdict(result.verdict, "*" if not result.coverage.is_full and bool(result.cases) else "")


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


def _print_grades(run: RunData, groups: Sequence[grades.GradeGroup]) -> None:
    say(text(grades.GRADES_TITLE, "bold"))
    table = terminal.table("", *(workload.name for workload in run.plan.workloads))
    for group in groups:
        roundings = (text(f"rounding {relative(error)}", "dim") for error in group.rounding.values())
        table.add_row(text(group.kind.describe_kind(), "bold"), *roundings)
        for row in group.rows:
            cells = (terminal.verdict(cell.grade, f" {grades.figure(cell)}") for cell in row.cells.values())
            table.add_row(text(row.name), *cells)
    terminal.console().print(table)
    rows = [row for group in groups for row in group.rows]
    notes = [f"{row.name}: {row.remark}." for row in rows if row.lacks_gradients]
    for row in rows:
        reasons = {workload: gist(row.cells[workload].reason, 160) for workload in row.workloads("not_run")}
        alike = grouped(reasons, reasons.__getitem__)
        notes += (f"{row.name} on {joined(own)}: {reason}" for reason, own in alike.items())
    layers = "; ".join(f"{workload.name} {layers_of(workload)}" for workload in run.plan.workloads)
    for line in (f"{grades.GRADE_LEGEND} Layers: {layers}.", *dict.fromkeys(notes)):
        terminal.paragraph(text(line, "dim"))


def _by_range(groups: Sequence[stress.StressGroup]) -> tuple[Table, str]:
    compares = any(group.shared for group in groups)
    table = terminal.table(
        "", "verdict", "failing", *RANGES, *(["of shared cases"] if compares else []), right_from=2
    )
    for group in groups:
        for r in group.results:
            losses = (_loss(r.by_range.get(name)) for name in RANGES)
            alike = [stress.failures(group.shared[r.target])] if r.target in group.shared else []
            table.add_row(text(r.target), _verdict(r), stress.failures(r.total), *losses, *alike)
    return table, " ".join([stress.CELL_LEGEND, *([stress.SHARED_LEGEND] if compares else [])])


def _by_kind(groups: Sequence[stress.StressGroup]) -> tuple[Table, str]:
    """A column for each dtype and params, so that the answer stays on the screen."""
    cells: dict[str, dict[int, Text]] = {}
    for column, group in enumerate(groups):
        for r in group.results:
            alike = group.shared.get(r.target)
            on_shared = f" ({alike.failing:,}/{alike.cases:,})" if alike else ""
            counts = f" {r.total.failing:,}/{r.cases:,}{on_shared}"
            cells.setdefault(r.path, {})[column] = _verdict(r) + counts
    table = terminal.table("", *(group.kind.describe_kind() for group in groups))
    table.columns[0].no_wrap = True
    for path, own in cells.items():
        table.add_row(text(path), *(own.get(column, "-") for column in range(len(groups))))
    return (
        table,
        "Failing cases. To compare paths, use those in brackets: the cases and outputs that all share.",
    )


def _print_stress(groups: Sequence[stress.StressGroup]) -> None:
    results = [result for group in groups for result in group.results]
    table, legend = _by_kind(groups) if len(results) > _MOST_ROWS and groups[1:] else _by_range(groups)
    say(text(stress.STRESS_TITLE, "bold"))
    terminal.console().print(table)
    _print_scopes(results)
    terminal.paragraph(text(legend, "dim"))


def _print_cause(group: CauseGroup) -> None:
    example, worst, root = group.findings[0], group.worst, group.root
    size = f"; at worst {Cell.found(worst).describe()}" if worst.worst_output else ""
    label = text(f"{group.id:<4}", "bold"), terminal.verdict(worst.verdict)
    say(*label, f" {group.title} ({group.cause}; {_families(group.paths)}{size})")
    lines = [f"smallest input: {example.smallest.recipe.describe()}"]
    if root:
        sentences = (
            f"{group.nature}, {root.when}.",
            group.reach,
            SAME_AS_TORCH if root.same_as_torch else "",
        )
        lines = [" ".join(filter(None, sentences)), f"Workaround: {group.workaround}."]
    if worst.verdict == "crashed":
        lines[1:] = gist(example.smallest.reason, 200), example.remedy
    for line in lines:
        terminal.console().print(Padding.indent(text(line, "dim"), 4))


def _print_causes(run: RunData) -> None:
    groups = worst_causes(cause_groups(run))
    if groups:
        say(text("The worst root causes" if run.root_causes else "The worst causes", "bold"))
    for group in groups[:_MOST_CAUSES]:
        _print_cause(group)
    if rest := groups[_MOST_CAUSES:]:
        say(text(f"    and {len(rest)} more in the report.", "dim"))
        for group in (group for group in rest if group.touches):
            say(text(f"    {group.id}: {group.title}. {group.reach}", "dim"))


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
    on_request = [path.name for path in registry.matching(["*"], run.plan.op) if path.on_request]
    if (
        on_request
        and present >= {path.name for path in registry.matching([], run.plan.op)}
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
    cases += f" of {OPS[run.plan.op].title}"
    say(Text(f"{cases} in {run.seconds:.0f} s{shard}", "bold"), f" ({machines})" if machines else "")
    answer = Answer.of(run)
    for lead, rest in answer.sentences:
        terminal.paragraph(text(lead, "bold"), text(f" {rest}"))
    say()
    if answer.grades:
        _print_grades(run, answer.grades)
    _print_causes(run)
    if answer.stress:
        _print_stress(answer.stress)
    _print_unmeasured(run)
    for remark in run.remarks:
        say(text(remark, "yellow"))
    if run.spot_check.cases:
        say(text(f"Spot check: {run.spot_check.describe()}.", "dim"))
    say("Report: ", text(folder / store.REPORT, "bold"))
