"""The few sentences that lead the terminal, the page and the notebook. They rest on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bnaudit.norms.ops import OPS
from bnaudit.report.choices import CHOICES, Cost, cost_of
from bnaudit.report.grades import GradeGroup, GradeRow, grade_groups
from bnaudit.report.recommendation import Sentence, best_row, recommendation
from bnaudit.report.stepped_layers import StepTable, about_persistent_mode, step_tables
from bnaudit.report.stress import StressGroup, ordinary_failures, stress_groups
from bnaudit.results import PathInfo, RunData, Tally
from bnaudit.results.severity import GRAVE_VERDICTS
from bnaudit.results.tally import grouped
from bnaudit.wording import abridged_list, counted, joined, relative

_MOST_AVOIDED = 3
_NO_WORKLOAD = Sentence(
    "No workload was measured,", "so this run does not say what a real network would lose."
)
_ByDtype = dict[str, list[GradeRow]]


@dataclass(frozen=True)
class Answer:
    """The first screen."""

    sentences: Sequence[Sentence]
    grades: Sequence[GradeGroup]
    stress: Sequence[StressGroup]
    steps: Sequence[StepTable]

    @classmethod
    def of(cls, run: RunData) -> "Answer":
        grades, stress = grade_groups(run), stress_groups(run)
        steps = step_tables(run, grades)
        rows = [row for group in grades for row in group.rows if row.is_graded]
        by_dtype: _ByDtype = grouped(rows, lambda row: row.target.dtype)
        wrong = {
            t for group in stress for t, tally in group.shared.items() if tally.verdict in GRAVE_VERDICTS
        }
        best = {dtype: best_row(own, wrong) for dtype, own in by_dtype.items()}
        rounding = {g.kind.dtype: max(filter(None, g.rounding.values()), default=None) for g in grades}
        sentences = [
            *(_about_mismatch(path) for path in run.paths if path.signature_mismatch),
            *([_NO_WORKLOAD] if not rows and any(result.cases for result in run.results) else []),
            *(recommendation(run, row, by_dtype[dtype], rounding[dtype]) for dtype, row in best.items()),
            *_about_parameters(OPS[run.plan.op].title, by_dtype, best),
            *(sentence for choice in CHOICES for sentence in _about_choice(choice, by_dtype, best)),
            *about_persistent_mode(steps),
            *_what_to_avoid(rows),
            _about_stress(run, [row for row in best.values() if row.is_usable]),
        ]
        if run.paths and all(path.signature_mismatch for path in run.paths):
            sentences = sentences[: len(run.paths)]
        return cls(sentences, grades, stress, steps)


def _about_mismatch(path: PathInfo) -> Sentence:
    return Sentence(f"{path.name} was not audited:", f"{path.signature_mismatch}.")


def _in_each(said: dict[str, str]) -> str:
    """What is said of each dtype, and once of those that agree."""
    return "; ".join(f"{text} in {joined(own)}" for text, own in grouped(said, said.__getitem__).items())


def _cost_of_casting(rows: Sequence[GradeRow], preferred: GradeRow) -> Cost | None:
    twins = grouped(sorted(rows, key=lambda row: row.target.params == "cast"), lambda row: row.name)
    costs = (Cost.of(*twins[name]) for name in (preferred.name, *twins) if len(twins[name]) == 2)
    return next(filter(None, costs), None)


def _about_parameters(op: str, by_dtype: _ByDtype, best: dict[str, GradeRow]) -> Iterator[Sentence]:
    said: dict[tuple[bool, str], dict[str, str]] = {}
    for dtype, rows in by_dtype.items():
        if cost := _cost_of_casting(rows, best[dtype]):
            is_harmful = cost.after.grade != "accurate" and cost.is_worse
            if is_harmful or cost.after.grade == "accurate":  # if both are bad, casting is not the question
                said.setdefault((is_harmful, cost.first.name), {})[dtype] = cost.describe_error()
    for (is_harmful, name), costs in said.items():
        if is_harmful:
            why = f"On {name}, casting them as model.half() does gives {_in_each(costs)}."
            yield Sentence(f"Keep {op}'s parameters in fp32.", why)
        else:
            why = f"Casting them gives {_in_each(costs)}, apart from what rounding them costs."
            yield Sentence(f"{name} does not need fp32 parameters.", why)


def _about_choice(choice: str, by_dtype: _ByDtype, best: dict[str, GradeRow]) -> Iterator[Sentence]:
    said: dict[str, dict[str, str]] = {}
    for dtype, rows in by_dtype.items():
        alike = [row for row in rows if row.target.params == best[dtype].target.params]
        if cost := cost_of(choice, alike, best[dtype]):
            said.setdefault(f"{cost.second.name} against {cost.first.name}", {})[dtype] = cost.describe()
    yield from (Sentence(choice, f"gives {_in_each(costs)}: {terms}.") for terms, costs in said.items())


def _what_to_avoid(rows: Sequence[GradeRow]) -> Iterator[Sentence]:
    broken = grouped(
        (row for row in rows if row.workloads("broken") and rows[1:]), lambda r: r.name_with_params
    )
    for name, own in list(broken.items())[:_MOST_AVOIDED]:
        row = max(own, key=lambda row: row.worst.rank)
        cell, subject = row.worst, f"In {row.target.dtype} it" if own[1:] else "It"
        why = cell.reason.rstrip(".") if cell.trouble else f"{cell.output} is off by {relative(cell.error)}"
        yield Sentence(
            f"Avoid {name} in {joined([row.target.dtype for row in own])}.",
            f"{subject} is broken on {row.describe(row.workloads('broken'))}: {why}.",
        )
    if others := list(broken)[_MOST_AVOIDED:]:
        yield Sentence("Also broken somewhere:", f"{abridged_list(others)}.")


def _count(count: int) -> str:
    return f"{count:,}" if count else "none"


def _about_stress(run: RunData, recommended: Sequence[GradeRow]) -> Sentence:
    measured = [result for result in run.results if result.cases]
    if not measured:
        has_extreme = any(tally.cases for result in run.results for tally in result.by_range.values())
        lead = "Nothing was measured in a range that counts," if has_extreme else "Nothing was measured,"
        return Sentence(lead, "so nothing has passed.")
    is_partial = any(not result.coverage.is_full for result in measured)
    scope = " The stress test covers part of the work only; its table says which." if is_partial else ""
    faulty = list(dict.fromkeys(result.path for result in measured if result.total.failing))
    if not faulty:
        cases = counted(sum(result.cases for result in measured), "deliberately hard case")
        return Sentence("Sound in the stress test:", f"none of {cases} fails.{scope}")
    who = "every path" if len(faulty) == len({r.path for r in measured}) > 1 else abridged_list(faulty)
    every = [m for result in measured for m in run.counted(result.target)]
    chosen = [m for row in recommended for m in row.all_cases] or every
    choices = "With the choices above" if len(recommended) > 1 else "With the choice above"
    subject = "In all" if len(chosen) == len(every) else choices
    tally, wrong = Tally.of(chosen), ordinary_failures(chosen)[0]
    verb = "fails" if tally.failing < 2 else "fail"
    said = f"{subject}, {_count(tally.failing)} of {counted(tally.cases, 'case')} {verb}"
    if tally.failing:
        said += f"; {_count(wrong)} of them with ordinary values and by over 1%"
    return Sentence(f"The stress test's deliberately hard inputs find faults in {who}.", f"{said}.{scope}")
