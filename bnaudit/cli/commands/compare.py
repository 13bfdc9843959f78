from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED, InputError, NothingMeasuredError, choose

if TYPE_CHECKING:
    from bnaudit.gate.compare.runs import RunComparison

STDOUT = Path("-")


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The stored run to hold the other to.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Best made with `sweep --like OLD`.")],
    factor: Annotated[
        float | None, typer.Option(metavar="X", help="How many times a ratio may grow.  [default: 2]")
    ] = None,
    noise: Annotated[
        float | None, typer.Option(metavar="RATIO", help="Ratios up to this never fail.  [default: 32]")
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="NAME", help="Ranges that count.  [default: narrow,typical,wide]"),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME", help="Outputs that count, such as y,dx.  [default: all]"),
    ] = None,
    require: Annotated[
        bool, typer.Option("--require", help="Fail if NEW lacks anything in OLD, or adds a wrong kernel.")
    ] = False,
    require_all: Annotated[
        bool, typer.Option("--require-all", help="Like --require, and fail too if NEW declined any case.")
    ] = False,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write Markdown for a pull request; - is stdout.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one HTML page.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file even if bnaudit did not write it.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show what got worse and what got better between two stored runs. Exit 1 if anything is worse."""
    from bnaudit import store
    from bnaudit.cases.recipe import RANGES
    from bnaudit.cli import terminal
    from bnaudit.gate.compare import documents
    from bnaudit.gate.compare.runs import ADVICE, compare_runs
    from bnaudit.results.regression import Rule
    from bnaudit.store.files import PAGE

    rule = Rule.chosen(factor, noise, outputs, require_all)
    counting = choose("range", ranges, RANGES) if ranges else ()
    if as_json and markdown == STDOUT:
        raise InputError("--json and --markdown - both need stdout; give the Markdown a file")
    markdown_file = None if markdown == STDOUT else markdown
    if html and markdown_file and html.resolve() == markdown_file.resolve():
        raise InputError("--html and --markdown need a file each")
    for file, kind in ((html, PAGE), (markdown_file, documents.MARKDOWN)):
        if file:
            kind.check(file, overwrite=overwrite)

    from bnaudit.norms.ops import OPS

    result = compare_runs(
        before := store.read_run(old), store.read_run(new), rule, counting, require or require_all
    )
    title = f"{OPS[before.plan.op].heading.replace(' ', '-')} accuracy: {new} against {old}"
    if html:
        documents.write_html(html, result.comparisons, title, result.problems)
    if markdown_file:
        documents.write_markdown(markdown_file, result.comparisons, title, result.problems)
    if as_json:
        terminal.print_json(_summary(result))
    elif markdown == STDOUT:
        print(documents.markdown(result.comparisons, title, result.problems))
    else:
        _print(result)
        for file in filter(None, (html, markdown_file)):
            terminal.say(f"Written: {file}")
    if not result.compared and not result.worse:
        raise NothingMeasuredError(f"no case could be compared; {ADVICE}")
    if result.fails:
        raise typer.Exit(EXIT_GATE_FAILED)


def _summary(result: "RunComparison") -> dict[str, Any]:
    kept = ("path", "dtype", "compared", "known_losses", "old_ratio", "new_ratio", "environment", "notes")
    results = [
        {
            **{key: stored[key] for key in kept},
            "status": c.status,
            "reason": c.problem or c.skipped or None,
            "coverage": c.coverage.to_json(),
            **c.counts,
            "changes": stored["changes"],
            "defects": stored["defects"],
        }
        for c, stored in ((c, c.to_json()) for c in result.comparisons)
    ]
    return {
        "passed": bool(result.compared) and not result.fails,
        "problems": result.problems,
        "results": results,
    }


def _print(result: "RunComparison") -> None:
    from bnaudit.cli import terminal
    from bnaudit.conclusion.screen import defect_lines, labelled
    from bnaudit.gate.compare import documents, text
    from bnaudit.gate.compare.runs import ADVICE
    from bnaudit.results.regression import BETTER, NOT_COMPARABLE
    from bnaudit.results.tally import grouped

    for c in result.comparisons:
        lines = text.worst_cases(c, most=1 if c.defects else 2) + [f"note: {note}" for note in c.notes]
        lines += [f"better: {text.case_line(changes)}" for changes in c.cases(BETTER)[:1]]
        lines += [reason for reason in (c.problem, c.skipped) if reason]
        lines += [f"covers {c.coverage.scope}"] if c.coverage.shortfall else []
        lines += defect_lines(c.defects) + list(labelled(text.next_steps(c)))
        if lines:
            terminal.say(terminal.text(c.title, "bold"))
            for line in lines:
                terminal.say(f"  {line}")
    table = terminal.table(*documents.COLUMNS, right_from=2)
    for c in result.comparisons:
        path, status, *figures = documents.row(c)
        style = "bold red" if c.fails else "green" if c.compared else "dim"
        table.add_row(terminal.text(path), terminal.text(status, style), *map(terminal.text, figures))
    terminal.say()
    terminal.console().print(table)
    terminal.say()
    changed = grouped((c for c in result.comparisons if c.environment), text.what_changed)
    for change, group in changed.items():
        whose = f"{', '.join(dict.fromkeys(c.path for c in group))}: " if len(changed) > 1 else ""
        terminal.say(whose + change)
    if result.compared and any(c.cases(NOT_COMPARABLE) for c in result.comparisons):
        terminal.say(f"To compare every case, {ADVICE}.")
    for problem in result.problems:
        terminal.say(f"Failed because {problem}.")
    terminal.say(terminal.text(documents.verdict(result.comparisons, result.problems), "bold"))
