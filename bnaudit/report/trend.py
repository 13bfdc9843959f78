"""Several runs side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from bnaudit.cases.recipe import COUNTED_RANGES, Recipe
from bnaudit.report.cells import Cell
from bnaudit.results import Finding, Measurement, Result, RunData, Target
from bnaudit.results.case_errors import DECLINED, CaseErrors
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE, Rule


@dataclass(frozen=True)
class ChangeCounts:
    cases: int
    worse: int
    better: int

    @classmethod
    def between(cls, before: Sequence[Measurement], after: Sequence[Measurement]) -> "ChangeCounts":
        """Count by the rule of `compare`.

        `compare` pairs only calls on equal thread counts, since it must blame the kernel. A trend pairs any,
        so that it can show what threads do.
        """
        old, new = (
            {m.recipe: m for m in side if m.recipe.range in COUNTED_RANGES} for side in (before, after)
        )
        pairs = (
            (CaseErrors.of(old[recipe]), CaseErrors.of(new[recipe])) for recipe in old.keys() & new.keys()
        )
        changes = [Rule().kinds(was, now) for was, now in pairs if {was.state, now.state} != {DECLINED}]
        counts = Counter(kind for kinds in changes for kind in kinds)
        return cls(len(changes) - counts[NOT_COMPARABLE], counts[WORSE], counts[BETTER])


@dataclass(frozen=True)
class TrendPoint:
    result: Result
    change: ChangeCounts | None  # from the last run before it that measured the target


def _counted_cases(measurements: Sequence[Measurement]) -> dict[Recipe, Measurement]:
    return {m.recipe: m for m in measurements if not m.is_declined and m.recipe.range in COUNTED_RANGES}


def history(runs: Sequence[RunData]) -> dict[Target, list[TrendPoint | None]]:
    """For each target that some run measured, its result in each run; None where a run lacks it."""
    targets = dict.fromkeys(result.target for run in runs for result in run.results if result.cases)
    return {target: _steps(runs, target) for target in targets}


def _steps(runs: Sequence[RunData], target: Target) -> list[TrendPoint | None]:
    steps: list[TrendPoint | None] = []
    before = None
    for run in runs:
        result = next((result for result in run.results if result.target == target), None)
        if result and run.by_target[target]:
            steps.append(
                TrendPoint(result, ChangeCounts.between(before, run.by_target[target]) if before else None)
            )
            before = run.by_target[target]
        else:
            steps.append(TrendPoint(result, None) if result else None)
    return steps


def mean_bits(runs: Sequence[RunData], target: Target) -> dict[int, float]:
    """By the run's position, the mean log2 of the ratio on the cases that every run of the target has."""
    each = (_counted_cases(run.by_target.get(target, [])) for run in runs)
    cases = {position: own for position, own in enumerate(each) if own}
    shared = set.intersection(*map(set, cases.values())) if len(cases) > 1 else set()
    return {
        position: fmean(loss.height for key in shared if (loss := Cell.over([own[key]])))
        for position, own in cases.items()
        if shared
    }


def causes(runs: Sequence[RunData]) -> dict[tuple[Target, str], list[Finding | None]]:
    """Each target's causes of error, with each run's most harmful finding of that cause."""
    found = [{(f.target, f.cause): f for f in reversed(run.findings)} for run in runs]
    keys = dict.fromkeys((f.target, f.cause) for run in reversed(runs) for f in run.findings)
    return {key: [own.get(key) for own in found] for key in keys}
