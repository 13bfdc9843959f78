"""The few sentences that lead the terminal, the page and the notebook. They rest on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bnaudit.report.choices import CHOICES, Cost, cost_of
from bnaudit.report.grades import GradeGroup, GradeRow, figure, grade_groups
from bnaudit.report.stress import StressGroup, stress_groups
from bnaudit.results import RunData, Target
from bnaudit.results.summary import grouped
from bnaudit.results.workloads import GRADES, worst_grading
from bnaudit.wording import counted, joined, relative

_MOST_NAMED = 3
_GRAVE = ("wrong", "crashed")


class Sentence(NamedTuple):
    lead: str  # the decision
    rest: str  # and why


_NO_WORKLOAD = Sentence(
    "No workload was measured,", "so this run does not say what a real network would lose."
)


@dataclass(frozen=True)
class Answer:
    """The first screen."""

    sentences: Sequence[Sentence]
    grades: Sequence[GradeGroup]
    stress: Sequence[StressGroup]

    @classmethod
    def of(cls, run: RunData) -> "Answer":
        grades, stress = grade_groups(run), stress_groups(run)
        rows = [
            row for group in grades for row in group.rows if len(row.workloads("not_run")) < len(row.cells)
        ]
        by_dtype: dict[str, list[GradeRow]] = grouped(rows, lambda row: row.target.dtype)
        wrong = {t for group in stress for t, tally in group.shared.items() if tally.verdict in _GRAVE}
        best = {dtype: _best(own, wrong) for dtype, own in by_dtype.items()}
        roundings = {group.kind.dtype: group.rounding for group in grades}
        sentences = [
            *([_NO_WORKLOAD] if not rows and any(result.cases for result in run.results) else []),
            *(_recommendation(run, row, by_dtype[dtype], roundings[dtype]) for dtype, row in best.items()),
            *_about_parameters(by_dtype, best),
            *(sentence for choice in CHOICES for sentence in _about_choice(choice, by_dtype, best)),
            *_what_to_avoid(rows),
            _about_stress(run, [row.target for row in best.values() if not row.workloads("broken")]),
        ]
        return cls(sentences, grades, stress)


def _in_each(said: dict[str, str]) -> str:
    """What is said of each dtype, and once of those that agree."""
    return "; ".join(f"{text} in {joined(own)}" for text, own in grouped(said, said.__getitem__).items())


def _best(rows: Sequence[GradeRow], gravely_wrong: set[Target]) -> GradeRow:
    """The row with the best grades. Among equals, the least error, unless another is clearly faster."""

    def standing(row: GradeRow) -> tuple[object, ...]:
        broken, not_run, degraded = (len(row.workloads(grade)) for grade in GRADES[:0:-1])
        is_special = row.fused or row.layout == "strided"  # no choice for an ordinary layer
        return (
            bool(broken),
            row.is_forward_only,
            is_special,
            broken,
            not_run,
            degraded,
            row.target in gravely_wrong,
        )

    equals = [row for row in rows if standing(row) == min(map(standing, rows))]
    best = min(equals, key=lambda row: worst_grading(row.cells.values()).rank)
    if best.workloads("degraded") or best.workloads("broken"):
        return best
    faster = [cost for row in equals if (cost := Cost.of(best, row)) and cost.is_clearly_faster]
    return min(faster, key=lambda cost: cost.times[-1]).second if faster else best


def _with_params(row: GradeRow) -> str:
    return " with ".join(filter(None, (row.name, row.target.describe_params())))


def _listed(names: Sequence[str]) -> str:
    return joined(
        names if len(names) <= _MOST_NAMED + 1 else [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    )


def _on(row: GradeRow, names: Sequence[str]) -> str:
    return f"all {len(names)} workloads" if len(names) == len(row.cells) > 2 else joined(names)


def _grades_in_words(row: GradeRow, rounding: dict[str, float | None]) -> str:
    clauses = []
    for grade in (grade for grade in GRADES if row.workloads(grade)):
        names = row.workloads(grade)
        cell = worst_grading(row.cells[name] for name in names)
        said = (
            ""
            if grade == "not_run"
            else f" ({cell.trouble})"
            if cell.trouble
            else f" (relative error {figure(cell)})"
        )
        clauses.append(f"{grade.replace('_', ' ')} on {_on(row, names)}{said}")
    alone = max(filter(None, rounding.values()), default=None)
    beside = f"; rounding to {row.target.dtype} alone costs {relative(alone)}" if alone else ""
    return f"{', and '.join(clauses)}{beside}."


def _purpose(run: RunData, row: GradeRow) -> str:
    if row.is_forward_only:
        return f"For {row.target.dtype} forward passes"
    trains = any(workload.training for workload in run.plan.workloads)
    return f"For {row.target.dtype} {'training' if trains else 'with frozen statistics'}"


def _recommendation(
    run: RunData, best: GradeRow, rows: Sequence[GradeRow], rounding: dict[str, float | None]
) -> Sentence:
    name, accurate, has_rivals = _with_params(best), best.workloads("accurate"), len(rows) > 1
    subject = "It"
    if best.workloads("broken"):
        decision = f"do not use {'any of these' if has_rivals else name}"
        subject = f"The least bad, {name}," if has_rivals else subject
    elif len(accurate) == len(best.cells):
        decision = f"use {name}" if has_rivals else f"{name} is accurate"
    elif has_rivals:
        decision = f"the best here is {name}"
    else:
        decision = f"{name} {'loses accuracy' if best.workloads('degraded') else 'ran only in part'}"
    alike = (
        r for r in rows if (r.target.params, r.is_forward_only) == (best.target.params, best.is_forward_only)
    )
    peers = [
        r.name for r in alike if r is not best and accurate and set(r.workloads("accurate")) >= set(accurate)
    ]
    also = f" Also accurate there: {_listed(peers)}." if peers else ""
    return Sentence(
        f"{_purpose(run, best)}, {decision}.", f"{subject} is {_grades_in_words(best, rounding)}{also}"
    )


def _cost_of_casting(rows: Sequence[GradeRow], preferred: GradeRow) -> Cost | None:
    twins = grouped(sorted(rows, key=lambda row: row.target.params == "cast"), lambda row: row.name)
    costs = (Cost.of(*twins[name]) for name in (preferred.name, *twins) if len(twins[name]) == 2)
    return next(filter(None, costs), None)


def _about_parameters(by_dtype: dict[str, list[GradeRow]], best: dict[str, GradeRow]) -> Iterator[Sentence]:
    harmful, harmless = dict[str, str](), dict[str, str]()
    for dtype, rows in by_dtype.items():
        if cost := _cost_of_casting(rows, best[dtype]):
            whose = "" if cost.first.name == best[dtype].name else f" for {cost.first.name}"
            is_harmful = cost.after.grade != "accurate" and cost.is_worse
            (harmful if is_harmful else harmless)[dtype] = cost.describe_error() + whose
    if harmful:
        why = f"Casting them, as model.half() does, gives {_in_each(harmful)}."
        yield Sentence("Keep batch norm's parameters in fp32.", why)
    if harmless:
        why = f"casting them gives {_in_each(harmless)}, beyond what rounding them costs."
        yield Sentence("The kernel does not need fp32 parameters:", why)


def _about_choice(
    choice: str, by_dtype: dict[str, list[GradeRow]], best: dict[str, GradeRow]
) -> Iterator[Sentence]:
    said: dict[str, dict[str, str]] = {}
    for dtype, rows in by_dtype.items():
        if cost := cost_of(
            choice, [r for r in rows if r.target.params == best[dtype].target.params], best[dtype]
        ):
            said.setdefault(f"{cost.second.name} against {cost.first.name}", {})[dtype] = cost.describe()
    yield from (Sentence(choice, f"gives {_in_each(costs)}: {terms}.") for terms, costs in said.items())


def _what_to_avoid(rows: Sequence[GradeRow]) -> Iterator[Sentence]:
    broken = grouped((row for row in rows if row.workloads("broken")), _with_params)
    for name, own in list(broken.items())[: _MOST_NAMED if rows[1:] else 0]:
        worst = max(own, key=lambda row: worst_grading(row.cells.values()).rank)
        cell = worst_grading(worst.cells.values())
        why = cell.reason if cell.trouble else f"{cell.output} is off by {relative(cell.error)}"
        dtypes, names = joined([row.target.dtype for row in own]), _on(worst, worst.workloads("broken"))
        where = f" In {worst.target.dtype} it" if own[1:] else " It"
        yield Sentence(
            f"Avoid {name} in {dtypes}.", f"{where.strip()} is broken on {names}: {why.rstrip('.')}."
        )
    if others := list(broken)[_MOST_NAMED:]:
        yield Sentence("Also broken somewhere:", f"{_listed(others)}.")


def _count(count: int) -> str:
    return f"{count:,}" if count else "none"


def _about_stress(run: RunData, recommended: Sequence[Target]) -> Sentence:
    measured = [result for result in run.results if result.cases]
    if not measured:
        has_extreme = any(tally.cases for result in run.results for tally in result.by_range.values())
        return Sentence(
            f"Nothing was measured{' in a range that counts' * has_extreme},", "so nothing has passed."
        )
    partial = sum(not result.coverage.is_full for result in measured)
    which = f"{partial} of its {len(measured)} results are" if partial < len(measured) else "It is"
    scope = f" {which} on part of the work only, as its table says." if partial else ""
    faulty = list(dict.fromkeys(result.path for result in measured if result.total.failing))
    if not faulty:
        cases = counted(sum(result.cases for result in measured), "deliberately hard case")
        return Sentence("Sound in the stress test:", f"none of {cases} fails.{scope}")
    who = "every path" if len(faulty) == len({result.path for result in measured}) > 1 else _listed(faulty)
    chosen = [result for result in measured if result.target in recommended] or measured
    subject = "In all" if chosen == measured else f"With the choice{'s' * (len(chosen) > 1)} above"
    cases, failing = counted(sum(r.cases for r in chosen), "case"), sum(r.total.failing for r in chosen)
    ordinary = (m for r in chosen for m in run.by_target[r.target] if m.recipe.range in ("narrow", "typical"))
    grave = sum(m.verdict in _GRAVE for m in ordinary)
    gravely = f"; {_count(grave)} of them with ordinary values and by over 1%" * bool(failing)
    return Sentence(
        f"The stress test's deliberately hard inputs find faults in {who}.",
        f"{subject}, {_count(failing)} of {cases} fail{'s' * (failing < 2)}{gravely}.{scope}",
    )
