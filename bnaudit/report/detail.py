"""All that the report shows of one path, dtype and params."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnaudit.cases.recipe import RANGES
from bnaudit.report.cells import Cell, outputs_in
from bnaudit.report.grades import row_name
from bnaudit.report.maps import on_grid
from bnaudit.report.statistics import ErrorStatistics, error_statistics
from bnaudit.results import Measurement, Result, RunData
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import Grading, WorkloadResult


@dataclass(frozen=True)
class Detail:
    result: Result
    by_output: dict[str, dict[str, Cell | None]]  # and by range
    statistics: dict[str, dict[str, ErrorStatistics]]  # by range, then by output
    crashes: Sequence[tuple[Measurement, int]]  # the smallest case of each kind, and the number of cases
    declines: Sequence[tuple[str, int]]
    unrepeatable: int

    @classmethod
    def of(cls, result: Result, measurements: Sequence[Measurement]) -> "Detail":
        ranges = grouped(measurements, lambda m: m.recipe.range)
        crashes = grouped((m for m in measurements if m.verdict == "crashed"), lambda m: m.reason)
        return cls(
            result,
            {
                output: {
                    name: Cell.over([m for m in ranges[name] if output in m.outputs], output)
                    for name in ranges
                }
                for output in outputs_in(measurements)
            },
            {
                name: statistics
                for name in RANGES
                if (statistics := error_statistics(on_grid(ranges.get(name, []))))
            },
            [
                (min(group, key=lambda m: m.recipe.elements), len(group))
                for group in sorted(crashes.values(), key=len, reverse=True)
            ],
            Counter(m.reason for m in measurements if m.verdict == "unsupported").most_common(),
            sum(not m.repeatable for m in measurements),
        )


@dataclass(frozen=True)
class WorkloadDetail:
    """One path's result on a workload, in one layout and on one thread count."""

    result: WorkloadResult  # with this layout's measurements alone
    name: str
    grading: Grading


def workload_details(run: RunData) -> dict[str, list[WorkloadDetail]]:
    """By workload."""
    details = [
        WorkloadDetail(
            replace(result, measurements=[m for m in result.measurements if m.recipe.layout == layout]),
            row_name(run, result.path, layout),
            grading,
        )
        for result in run.workloads
        for layout, grading in result.by_layout.items()
        if layout
    ]
    return grouped(details, lambda detail: detail.result.name)
