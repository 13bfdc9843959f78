"""The table of grades: each path on each workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD
from bnaudit.report.stress import ordinary_failures
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import OWN, Grading, WorkloadResult, rounding_of, worst_grading
from bnaudit.wording import joined, relative

# Wrong on this share of its ordinary stress cases, a path has a bug that the workloads merely missed.
OFTEN = 0.05
GRADES_TITLE = "Real networks: the relative error on the worst layer"
GRADE_LEGEND = (
    "accurate: as good as the format, or sound arithmetic, allows. "
    "degraded: worse, by the figure shown. broken: over 5%, NaN or a crash."
)


@dataclass(frozen=True)
class GradeRow:
    target: Target
    layout: str
    name: str  # the path, and the layout too if it has several
    fused: bool
    device: str
    cells: dict[str, Grading] = field(compare=False)  # by workload: the worst of its thread counts
    measurements: Sequence[Measurement] = field(compare=False, repr=False)
    # In its layout, with those of the stress test.
    all_cases: Sequence[Measurement] = field(compare=False, repr=False)

    @property
    def name_with_params(self) -> str:
        return " with ".join(filter(None, (self.name, self.target.describe_params())))

    @property
    def worst(self) -> Grading:
        return worst_grading(self.cells.values())

    @property
    def is_graded(self) -> bool:
        return any(cell.grade != "not_run" for cell in self.cells.values())

    @cached_property
    def ordinary_failures(self) -> tuple[int, int]:
        return ordinary_failures(self.all_cases)

    @property
    def is_often_wrong(self) -> bool:
        wrong, cases = self.ordinary_failures
        return wrong > OFTEN * cases

    @property
    def is_usable(self) -> bool:
        return not self.workloads("broken") and not self.is_often_wrong

    @property
    def lacks_gradients(self) -> list[str]:
        """The workloads whose grade rests on the forward pass alone."""
        answered = grouped((m for m in self.measurements if m.outputs), lambda m: m.series)
        graded = (name for name in answered if self.cells[name].grade != "not_run")
        return [name for name in graded if not any(map(has_gradients, answered[name]))]

    @property
    def is_forward_only(self) -> bool:
        return bool(self.lacks_gradients) and not any(map(has_gradients, self.measurements))

    @property
    def remark(self) -> str:
        """How its work differs from the others'."""
        lacking = self.lacks_gradients
        passes = "forward only" + ("" if self.is_forward_only else f" on {joined(lacking)}")
        has_relu = all(OPS[m.recipe.op].fuses_relu for m in self.measurements)
        fusion = "with add and ReLU" if has_relu else "with add"
        return "; ".join(words for words, applies in ((fusion, self.fused), (passes, lacking)) if applies)

    def workloads(self, grade: str) -> list[str]:
        return [name for name, cell in self.cells.items() if cell.grade == grade]

    def describe(self, workloads: Sequence[str]) -> str:
        if len(workloads) == len(self.cells) > 2:
            return f"all {len(workloads)} workloads"
        return joined([in_prose(name) for name in workloads])


@dataclass(frozen=True)
class GradeGroup:
    """The rows of one dtype and params."""

    kind: Target  # under an empty path
    rows: Sequence[GradeRow]
    rounding: dict[str, float | None]  # by workload, and the same for every group of a dtype


def has_gradients(m: Measurement) -> bool:
    return any(name in BACKWARD for name in m.outputs)


def in_prose(workload: str) -> str:
    return "your shapes" if workload == OWN else workload


def figure(grading: Grading) -> str:
    """What stands beside a grade."""
    return grading.trouble or ("" if grading.grade == "not_run" else relative(grading.error))


def row_name(run: RunData, path: str, layout: str) -> str:
    return f"{path} ({layout.replace('_', '-')})" if len(run.path_info(path).layouts) > 1 else path


def _row(run: RunData, layout: str, results: Sequence[WorkloadResult]) -> GradeRow:
    target, by_name = results[0].target, grouped(results, lambda result: result.name)
    return GradeRow(
        target,
        layout,
        row_name(run, target.path, layout),
        run.path_info(target.path).fused,
        run.path_info(target.path).device,
        {name: worst_grading(result.by_layout[layout] for result in own) for name, own in by_name.items()},
        [m for result in results for m in result.measurements if m.recipe.layout == layout],
        [m for m in run.counted(target) if m.recipe.layout == layout],
    )


def grade_groups(run: RunData) -> list[GradeGroup]:
    """Paths that could not be asked have no row."""
    by_target = grouped(run.workloads, lambda result: result.target)
    rows = [_row(run, layout, own) for own in by_target.values() for layout in own[0].by_layout if layout]

    def rounding(dtype: str, name: str) -> float | None:
        return rounding_of(
            [m for r in run.workloads if (r.dtype, r.name) == (dtype, name) for m in r.measurements]
        )

    by_kind = grouped(rows, lambda row: row.target.kind)
    return [
        GradeGroup(kind, by_kind[kind], {w.name: rounding(kind.dtype, w.name) for w in run.plan.workloads})
        for kind in run.kinds
        if kind in by_kind
    ]
