"""A conclusion as plain text, for a terminal, an assertion or a failed test."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from bnaudit.conclusion import phrases
from bnaudit.conclusion.advice import advice, caveat, multiple
from bnaudit.conclusion.comparison import PathComparison, is_broken
from bnaudit.conclusion.defects import Defect
from bnaudit.conclusion.gaps import NEVER_TRIED
from bnaudit.conclusion.phrases import Line
from bnaudit.conclusion.record import Conclusion
from bnaudit.results.tally import grouped
from bnaudit.wording import abridged_list, joined, printable, relative

WIDTH = 120
_SURVEY_LINES = 30
_IN_FULL = 5  # defects. The rest get a line each


def wrapped(text: str, width: int, start: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=start,
        subsequent_indent=" " * (len(start) or 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def labelled(lines: Sequence[Line], width: int = WIDTH, indent: int = 0) -> Iterator[str]:
    column = max((len(line.label) for line in lines), default=0) + 2
    for line in lines:
        start = " " * indent + line.label.ljust(column)
        code = printable(line.text).replace("\n", "\n" + " " * len(start))
        yield from [start + code] if line.is_code else wrapped(line.text, width, start)


def numbered_block(number: str, heading: str, lines: Sequence[Line], width: int) -> list[str]:
    return [*wrapped(heading, width, f"{number}. "), *labelled(lines, width, len(number) + 2)]


def defect_lines(
    defects: Sequence[Defect], folder: Path | None = None, width: int = WIDTH, *, say_where: bool = False
) -> list[str]:
    """Each defect after an empty line."""
    lines = []
    for place, defect in enumerate(defects, 1):
        facts = [Line("In", phrases.affected(defect))] if say_where else []
        facts += phrases.lines_of(defect, folder)
        number = phrases.number_of(defect.id) if defect.id.startswith("R") else str(place)
        lines += [""] if place <= _IN_FULL + 1 else []
        lines += numbered_block(number, phrases.heading(defect), facts if place <= _IN_FULL else [], width)
    return lines


def _table(comparisons: Sequence[PathComparison], width: int) -> list[str]:
    cells = [(c, entry) for c in comparisons for entry in c.entries if entry.error]
    kinds = list(dict.fromkeys(entry.target.kind for _, entry in cells))
    if not cells:
        return []
    rows = [["x in", *(kind.dtype for kind in kinds), ""]] if len(comparisons) > 1 else []
    rows.append(
        ["parameters in", *(kind.dtype if kind.params == "cast" else kind.params for kind in kinds), ""]
    )
    for title, own in grouped(cells, lambda cell: cell[1].title).items():
        figures = {entry.target.kind: multiple(comparison, entry) for comparison, entry in own}
        worst = max((entry for _, entry in own), key=lambda entry: entry.size)
        note = f"at worst {phrases.off_by(worst.error)}" if worst.error and is_broken(worst) else ""
        rows.append([printable(title), *(figures.get(kind, "–") for kind in kinds), caveat(*own[0]) or note])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    roundings = joined([f"{relative(c.rounding)} in {c.dtype}" for c in comparisons if c.rounding])
    lines = wrapped(f"Error on real networks' layers. 1× is that of rounding alone: {roundings}.", width)
    for name, *figures_in_row, note in rows:
        aligned = (figure.rjust(size + 3) for figure, size in zip(figures_in_row, widths[1:], strict=False))
        lines.append(f"  {name.ljust(widths[0])}{''.join(aligned)}   {printable(note)}".rstrip())
    return ["", *lines]


def _paths_compared(conclusion: Conclusion, width: int) -> list[str]:
    said = list(labelled(advice(conclusion.comparisons, conclusion.run.plan.op), width))
    return [*_table(conclusion.comparisons, width), *([""] if said else []), *said]


def _worst_defects(conclusion: Conclusion, room: int, width: int) -> list[str]:
    """As many as there is room for, and one at least."""
    defects, ending, blocks = conclusion.counted_defects, ":", list[str]()
    for defect in defects:
        is_everywhere = len(defect.paths) == len(conclusion.subjects) > 1
        where = "every path" if is_everywhere else abridged_list(defect.paths, 2)
        facts = [line for line in phrases.lines_of(defect) if line.label in ("When", "Workaround")]
        block = numbered_block(phrases.number_of(defect.id), phrases.heading(defect, where), facts, width)
        if blocks and len(blocks) + len(block) > room - 2:
            ending = ". The report has them all. These are the worst:"
            break
        blocks += block
    return [
        "",
        f"Hard inputs found {phrases.count_of(defects) + ending if defects else 'no defect.'}",
        *blocks,
    ]


def _foot(conclusion: Conclusion, report: Path | None, width: int) -> list[str]:
    gaps = [phrases.gap_in_words(gap) for gap in conclusion.gaps]
    if conclusion.is_survey and conclusion.cases and report:
        gaps = [gap.what for gap in conclusion.gaps if not gap.path and gap.what != NEVER_TRIED]
        gaps.append("see the report for more")
    facts = [] if conclusion.is_survey else phrases.reproducibility(conclusion)
    lines = wrapped(f"Reproducibility: {'; '.join(facts)}.", width) if facts else []
    lines += wrapped(f"Not tested: {'; '.join(gaps)}.", width) if gaps else []
    return ["", *lines, *([printable(f"Report: {report}")] if report else [])]


def screen(conclusion: Conclusion, report: Path | None = None, width: int = WIDTH) -> str:
    """`report` is the run's page, beside which its scripts are."""
    start = "" if conclusion.is_survey else f"{conclusion.outcome.upper()}  "
    lines = wrapped(phrases.headline(conclusion), width, start)
    lines += labelled(list(phrases.reasons(conclusion)), width, 2)
    foot, defects = _foot(conclusion, report, width), conclusion.counted_defects
    if conclusion.is_survey:
        lines += _paths_compared(conclusion, width)
        lines += (
            _worst_defects(conclusion, _SURVEY_LINES - len(lines) - len(foot), width)
            if conclusion.cases
            else []
        )
    else:
        say_where = sum(map(len, conclusion.subjects.values())) > 1
        lines += defect_lines(defects, report and report.parent, width, say_where=say_where)
        if len({entry.target.path for c in conclusion.comparisons for entry in c.entries}) > 1:
            lines += _paths_compared(conclusion, width)
    return "\n".join([*lines, *foot]).rstrip()
