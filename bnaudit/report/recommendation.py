"""Which row of a dtype to use, and the sentence that says why."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from bnaudit.norms.ops import OPS
from bnaudit.report.choices import Cost
from bnaudit.report.grades import GradeRow, figure
from bnaudit.results import RootCause, RunData, Target
from bnaudit.results.severity import GRAVE_VERDICTS
from bnaudit.results.workloads import GRADES, Grading, worst_grading
from bnaudit.wording import abridged_list, relative


class Sentence(NamedTuple):
    lead: str  # the decision
    rest: str  # and why


def best_row(rows: Sequence[GradeRow], wrong_on_shared_cases: Collection[Target]) -> GradeRow:
    """The row with the best grades. Among equals, the least error, unless another is clearly faster."""
    suspect = {*wrong_on_shared_cases, *(row.target for row in rows if row.workloads("broken"))}

    def standing(row: GradeRow) -> tuple[int, ...]:
        broken, not_run, degraded = (len(row.workloads(g)) for g in ("broken", "not_run", "degraded"))
        is_special = row.fused or row.layout == "strided"  # no choice for an ordinary layer
        usable = not row.is_usable, row.is_forward_only, is_special
        # Rounding the parameters is not charged to a kernel, so casting them must not win a tie.
        return *usable, broken, not_run, degraded, row.target in suspect, row.target.params == "cast"

    top = min(map(standing, rows))
    equals = [row for row in rows if standing(row) == top]
    best = min(equals, key=lambda row: row.worst.rank)
    if best.workloads("degraded") or best.workloads("broken"):
        return best
    faster = [cost for row in equals if (cost := Cost.of(best, row)) and cost.is_clearly_faster]
    return min(faster, key=lambda cost: cost.times[-1]).second if faster else best


def _size(cell: Grading) -> str:
    if cell.grade == "not_run":
        return ""
    where = "" if cell.grade == "accurate" else f" in {cell.output}"
    return f" ({cell.trouble})" if cell.trouble else f" (relative error {figure(cell)}{where})"


def _grades_in_words(row: GradeRow) -> str:
    by_grade = {grade: names for grade in GRADES if (names := row.workloads(grade))}
    clauses = []
    for grade, names in by_grade.items():
        size = _size(worst_grading(row.cells[name] for name in names))
        clauses.append(f"{grade.replace('_', ' ')} on {row.describe(names)}{size}")
    return ", and ".join(clauses)


def _purpose(run: RunData, row: GradeRow) -> str:
    if row.is_forward_only:
        return f"For {row.target.dtype} forward passes"
    trains = any(workload.training for workload in run.plan.workloads)
    return f"For {row.target.dtype} {'training' if trains else 'with frozen statistics'}"


def _decision(best: GradeRow, has_rivals: bool) -> str:
    name = best.name_with_params
    if not best.is_usable:
        verb = "use" if best.workloads("broken") else "rely on"
        return f"do not {verb} {'any of these' if has_rivals else name}"
    if best.worst.grade == "accurate":
        return f"use {name}" if has_rivals else f"{name} is accurate"
    if has_rivals:
        return f"the best here is {name}"
    return f"{name} {'loses accuracy' if best.workloads('degraded') else 'ran only in part'}"


def _peers(best: GradeRow, rows: Sequence[GradeRow]) -> list[str]:
    """The rows that do the same passes, and are accurate wherever the best is."""
    accurate, kind = set(best.workloads("accurate")), (best.target.params, best.is_forward_only)
    alike = (
        r for r in rows if r is not best and r.is_usable and (r.target.params, r.is_forward_only) == kind
    )
    return [row.name for row in alike if accurate and accurate <= set(row.workloads("accurate"))]


def _logic_bugs(run: RunData, row: GradeRow) -> list[RootCause]:
    """Those that make this row's own cases wrong, though the workloads may not meet them."""
    grave = [m for m in row.all_cases if m.verdict in GRAVE_VERDICTS]
    return [root for root in run.touching(grave) if root.kind == "logic"]


def recommendation(
    run: RunData, best: GradeRow, rows: Sequence[GradeRow], rounding: float | None
) -> Sentence:
    has_rivals = len(rows) > 1
    subject = f"The least bad, {best.name_with_params}," if has_rivals and not best.is_usable else "It"
    beside = f"; rounding to {best.target.dtype} alone costs {relative(rounding)}" if rounding else ""
    why = [f"{subject} is {_grades_in_words(best)}{beside}."]
    if best.is_often_wrong and not best.workloads("broken"):
        wrong, cases = best.ordinary_failures
        why.append(f"But it is wrong on {wrong:,} of {cases:,} stress cases with ordinary values.")
    bugs = _logic_bugs(run, best) if best.is_usable else []
    why += (
        f"But {root.id}, a logic bug, makes it wrong {root.conditions[best.target.path]}."
        for root in bugs[:1]
    )
    if best.fused:
        formula = "relu(BN(x) + z)" if OPS[run.plan.op].fuses_relu else "norm(x + z)"
        why.append(f"It computes {formula}, so it serves only such layers.")
    if peers := _peers(best, rows):
        why.append(f"Accurate on the same workloads: {abridged_list(peers)}.")
    caveat = f", but for {abridged_list([root.id for root in bugs])}" if bugs else ""
    return Sentence(f"{_purpose(run, best)}, {_decision(best, has_rivals)}{caveat}.", " ".join(why))
