"""The table of verdicts: each path at its worst, over deliberately hard inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bnaudit.cases.recipe import ORDINARY_RANGES
from bnaudit.report.cells import outputs_in
from bnaudit.report.common_cases import shared
from bnaudit.report.maps import on_grid
from bnaudit.results import Measurement, Result, RunData, Tally, Target
from bnaudit.results.severity import GRAVE_VERDICTS

STRESS_TITLE = "Stress test: the worst over deliberately hard inputs"
CELL_LEGEND = (
    "The largest error in each range, in ULPs of the data's format at the output's size; "
    "! marks one of over 1%. The extreme range does not count."
)
SHARED_LEGEND = (
    "Paths take different cases, so compare them only on the shared cases, and the outputs that all give."
)


@dataclass(frozen=True)
class StressGroup:
    """The results of one dtype and params that measured something."""

    kind: Target  # under an empty path
    results: Sequence[Result]
    shared: dict[Target, Tally]  # on the grid's cases that all ran; empty for a path alone
    shared_outputs: Sequence[str]


def stress_groups(run: RunData) -> list[StressGroup]:
    groups = []
    for kind in run.kinds:
        results = [
            r for r in run.results if r.target.kind == kind and any(t.cases for t in r.by_range.values())
        ]
        # One that declined most of its cases would leave the others next to nothing to share.
        cases = {r.target: on_grid(run.counted(r.target)) for r in results if r.cases > r.total.declined}
        alike = shared(cases) if len(cases) > 1 else {}
        outputs = outputs_in([m for own in alike.values() for m in own])
        if results:
            groups.append(StressGroup(kind, results, {t: Tally.of(own) for t, own in alike.items()}, outputs))
    return groups


def ordinary_failures(measurements: Sequence[Measurement]) -> tuple[int, int]:
    """Of the cases with a unit test's or a trained network's values: how many are wrong, and how many ran."""
    ran = [m for m in measurements if m.recipe.range in ORDINARY_RANGES and not m.is_declined]
    return sum(m.verdict in GRAVE_VERDICTS for m in ran), len(ran)


def failures(tally: Tally) -> str:
    return f"{tally.failing:,} of {tally.cases:,}"
