"""The workloads' layers with their values stepped up: where each accelerated path gives way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bnaudit.inputs.workloads import STEPS, step_name, steps_from, values_of
from bnaudit.report.choices import PERSISTENT, Cost, pairs_for
from bnaudit.report.grades import GradeGroup, GradeRow
from bnaudit.report.recommendation import Sentence
from bnaudit.results import RunData, Target
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import graded
from bnaudit.wording import counted


@dataclass(frozen=True)
class StepTable:
    """One dtype and params."""

    kind: Target
    steps: Sequence[str]
    layers: Sequence[tuple[int, ...]]
    rows: Sequence[GradeRow]  # with a step wherever such a row has a workload

    @staticmethod
    def counts(row: GradeRow, step: str) -> tuple[int, int]:
        """The layers that are not accurate, and those that ran."""
        ran = [m for m in row.measurements if m.series == step and not m.is_declined]
        return sum(graded([m]).grade != "accurate" for m in ran), len(ran)


def step_tables(run: RunData, grades: Sequence[GradeGroup]) -> list[StepTable]:
    tables = []
    for group in grades:
        rows = [row for row in map(_by_step, group.rows) if row.measurements]
        if recipes := [m.recipe for row in rows for m in row.measurements]:
            layer = values_of(
                run.plan.workloads[0], recipes[0].shape, group.kind.dtype, group.kind.params, run.plan
            )
            steps = [
                name for name in map(step_name, steps_from(layer)) if any(name in row.cells for row in rows)
            ]
            tables.append(StepTable(group.kind, steps, sorted({recipe.shape for recipe in recipes}), rows))
    return tables


def _by_step(row: GradeRow) -> GradeRow:
    steps = [m.but(series=step_name(m.recipe)) for m in row.all_cases if m.series == STEPS]
    cells = {
        step: graded([m for m in own if not m.is_declined] or own)
        for step, own in grouped(steps, lambda m: m.series).items()
    }
    return replace(row, cells=cells, measurements=steps)


def about_persistent_mode(tables: Sequence[StepTable]) -> Iterator[Sentence]:
    """Whether it gives way sooner than spatial mode, on the same bits."""
    for table in tables:
        for first, second in pairs_for(PERSISTENT, table.rows):
            ran = {m.recipe.shape for m in second.measurements if not m.is_declined}
            if cost := Cost.of(first, second):
                said = f"{cost.describe_error()} in {table.kind.dtype}: {second.name} against {first.name}"
                scope = f"on the {counted(len(ran), 'layer')} of {len(table.layers)} where it is not declined"
                yield Sentence(
                    "With offsets and magnitudes stepped up, persistent mode", f"gives {said}, {scope}."
                )
