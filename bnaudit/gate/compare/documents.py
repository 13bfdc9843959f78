"""Comparisons as HTML and as Markdown."""

from collections.abc import Sequence
from pathlib import Path

from bnaudit.conclusion.phrases import heading, lines_of
from bnaudit.gate.compare import text
from bnaudit.gate.compare.comparison import SKIPPED, Comparison
from bnaudit.report.page import render
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE
from bnaudit.store.files import FileKind, write_atomically
from bnaudit.wording import abridged_list, code_block, counted, joined, markdown_text

KINDS = (WORSE, NOT_COMPARABLE, BETTER)
COLUMNS = ("Path", "Result", "Compared", *(kind.capitalize() for kind in KINDS), "How much worse")
ROWS_IN_HTML = 200  # cases of each kind, for each path and dtype
ROWS_IN_MARKDOWN = 5
LONGEST_COMMENT = 60_000  # GitHub refuses comments past 65,536 characters
_MARK = "<!-- bnaudit compare -->"
MARKDOWN = FileKind("a comparison", _MARK, within=len(_MARK))  # pasted into the user's notes, it is theirs


def verdict(comparisons: Sequence[Comparison], problems: Sequence[str] = ()) -> str:
    """One sentence for the top of a page."""
    worse, unmatched, better = (sum(len(c.cases(kind)) for c in comparisons) for kind in KINDS)
    compared, written = sum(c.compared for c in comparisons), sum(bool(c.written) for c in comparisons)
    counts = f"{worse:,} worse, {better:,} better, {unmatched:,} not comparable"
    tally = f"{counted(compared, 'case')} compared: {counts}."
    if nans := sum(any(c.has_new_nan for c in case) for each in comparisons for case in each.cases(WORSE)):
        tally += f" There is new NaN or inf in {counted(nans, 'case')}."
    if wrong := [c.title for c in comparisons if c.wrong]:
        tally += f" Wrong on ordinary inputs: {abridged_list(list(dict.fromkeys(wrong)))}."
    if problems or any(c.fails for c in comparisons):
        reasons = [f"{c.title}: {c.problem}." for c in comparisons if c.problem]
        return " ".join(["Failed.", tally, *(() if worse or unmatched else reasons[:1])])
    if written:
        return f"Wrote {counted(written, 'baseline')}. {tally}"
    skipped = [c for c in comparisons if c.status == SKIPPED]
    unsound = [c.title for c in skipped if c.known_losses and not c.compared]
    remark = f" New and inaccurate: {joined(unsound)}." if unsound else ""
    if not compared:
        return f"Nothing was compared.{remark}"
    if partial := sum(bool(c.coverage.shortfall) for c in comparisons):
        remark += f" Only part of the work is covered in {partial} of {counted(len(comparisons), 'row')}."
    return f"Passed{f', with {len(skipped)} skipped' if skipped else ''}. {tally}{remark}"


def row(comparison: Comparison) -> tuple[str, ...]:
    """The cells under COLUMNS."""
    counts = (comparison.compared, *(len(comparison.cases(kind)) for kind in KINDS))
    return comparison.title, comparison.status, *(f"{n:,}" for n in counts), comparison.harm


def _ranked(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return sorted(comparisons, key=lambda c: (not c.cases(WORSE), not c.fails))


def write_html(
    file: Path, comparisons: Sequence[Comparison], title: str, problems: Sequence[str] = ()
) -> None:
    page = render(
        "gate.html",
        package="bnaudit.gate.compare",
        title=title,
        verdict=verdict(comparisons, problems),
        problems=problems,
        comparisons=_ranked(comparisons),
        rules=list(dict.fromkeys(c.rule for c in comparisons if c.rule)),
        kinds=KINDS,
        most=ROWS_IN_HTML,
        text=text,
        heading=heading,
        lines_of=lines_of,
    )
    write_atomically(file, page)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    lines = [header, ["---"] * len(header), *([markdown_text(cell) for cell in cells] for cells in rows)]
    return [*(f"| {' | '.join(line)} |" for line in lines), ""]


def _section(comparison: Comparison) -> list[str]:
    lines = [f"### {markdown_text(comparison.title)}", "", markdown_text(comparison.tally), ""]
    if comparison.environment:
        lines += [markdown_text(text.what_changed(comparison)), ""]
    for defect in comparison.defects:
        facts = (
            f"- {line.label}: {markdown_text(line.text)}" for line in lines_of(defect) if not line.is_code
        )
        lines += [f"**{markdown_text(heading(defect))}**", "", *facts, ""]
    lines += [line for note in comparison.notes for line in (markdown_text(f"Note: {note}"), "")]
    for kind in KINDS:
        cases = comparison.cases(kind)
        shown = [change for changes in cases[:ROWS_IN_MARKDOWN] for change in changes]
        if shown:
            some = (
                f", the first {ROWS_IN_MARKDOWN} of {len(cases):,} cases"
                if len(cases) > ROWS_IN_MARKDOWN
                else ""
            )
            lines += [f"**{kind.capitalize()}**{some}", ""]
            rows = [(c.output or "the call", c.old, c.new, c.recipe.describe()) for c in shown]
            lines += _table(("Output", "Old", "New", "Input"), rows)
        if shown and kind == WORSE and comparison.replay(shown[0]):
            lines += [code_block(comparison.replay(shown[0]), "sh"), ""]
    return lines


def markdown(comparisons: Sequence[Comparison], title: str, problems: Sequence[str] = ()) -> str:
    ranked = _ranked(comparisons)
    lines = [_MARK, f"## {markdown_text(title)}", "", f"**{verdict(comparisons, problems)}**", ""]
    lines += [line for problem in problems for line in (markdown_text(f"Failed because {problem}."), "")]
    lines += _table(COLUMNS, [row(c) for c in ranked])
    lines += [
        line for rule in dict.fromkeys(c.rule for c in ranked if c.rule) for line in (markdown_text(rule), "")
    ]
    detailed = [c for c in ranked if c.changes or c.notes or c.problem or c.skipped or c.coverage.shortfall]
    for done, comparison in enumerate(detailed):
        section = _section(comparison)
        if sum(len(line) + 1 for line in (*lines, *section)) > LONGEST_COMMENT:
            lines += [f"The details of {len(detailed) - done} more do not fit here; `--html` has them.", ""]
            break
        lines += section
    return "\n".join(lines)


def write_markdown(
    file: Path, comparisons: Sequence[Comparison], title: str, problems: Sequence[str]
) -> None:
    write_atomically(file, markdown(comparisons, title, problems))
