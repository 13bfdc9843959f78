"""All that the report shows of one path, dtype and params."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnaudit.cases.recipe import RANGES
from bnaudit.conclusion.common_cases import on_grid
from bnaudit.report.cells import EVERY_OUTPUT, Cell, outputs_in
from bnaudit.report.maps import HeatMap, magnitude_map
from bnaudit.report.statistics import ErrorStatistics, error_statistics
from bnaudit.results import Measurement, Result, RunData
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import WorkloadResult


@dataclass(frozen=True)
class Detail:
    result: Result
    by_output: dict[str, dict[str, Cell | None]]  # and by range
    statistics: dict[str, dict[str, ErrorStatistics]]  # by range, then by output
    crashes: Sequence[tuple[Measurement, int]]  # the smallest case of each kind, and the number of cases
    declines: Sequence[tuple[str, int]]
    unrepeatable: int
    by_magnitude: dict[str, HeatMap]  # by output
    workloads: Sequence[tuple[str, WorkloadResult]]  # each with one layout's measurements

    @classmethod
    def of(cls, run: RunData, result: Result) -> "Detail":
        target, measurements = result.target, run.by_target[result.target]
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
            {
                name: magnitude_map({target: measurements}, name)
                for name in (EVERY_OUTPUT, *outputs_in(measurements))
            },
            [
                (layout, replace(workload, by_layout={layout: workload.by_layout[layout]}, measurements=own))
                for workload in run.workloads
                if workload.target == target
                for layout, own in grouped(workload.measurements, lambda m: m.recipe.layout).items()
                if layout in workload.by_layout
            ],
        )
