"""Checking the scorer's own reference against mpmath, on the machine and the cases of a real run."""

from collections.abc import Iterable

import numpy as np
from bnaudit_reference import exact

from bnaudit.cases.case import Case, Conventions
from bnaudit.cases.recipe import COUNTED_RANGES, Recipe
from bnaudit.inputs import expand
from bnaudit.measure.plain import by_reference
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.results import LIMIT, SpotCheck

_MOST_ELEMENTS = 512  # mpmath takes some 50 us for each
_MOST_SHARE = 1e-3  # of the allowance, that the two references may be apart


def spot_check(recipes: Iterable[Recipe], count: int, *, fused: bool = False) -> SpotCheck:
    """Check up to `count` of a run's cases. Raises RuntimeError if the scorer cannot be trusted here."""
    checks = [spot_check_case(expand(recipe, fused=fused)) for recipe in _picked(list(recipes), count)]
    result = SpotCheck.combined(checks)
    if result.worst_share > _MOST_SHARE:
        raise RuntimeError(
            f"the verdicts cannot be trusted: the reference is off from mpmath by {result.worst_share:.1e} "
            f"of the allowance, and may be off by {_MOST_SHARE:g}"
        )
    return result


def _picked(recipes: list[Recipe], count: int) -> list[Recipe]:
    """Small cases, spread evenly from the largest offset down, or one made small if there is none."""
    small = {r for r in recipes if 1 < r.n <= r.elements <= _MOST_ELEMENTS and r.range in COUNTED_RANGES}
    ordered = sorted(small, key=lambda r: (r.offset, repr(r)), reverse=True)
    return ordered[:: max(1, len(ordered) // count)][:count] or [r.like((4, 2, 4, 4)) for r in recipes[:1]]


def spot_check_case(case: Case) -> SpotCheck:
    """Score mpmath's answers as though a kernel gave them. Any error found is then the scorer's."""
    answers = by_reference(exact, case, Conventions())
    rounded = {name: values.astype(np.float64) for name, values in answers.items()}
    errors = scorer_for(case).score(rounded, any_format=True).values()
    worst = max(error.severity.ratio_up_to(np.inf) for error in errors)
    return SpotCheck(cases=1, elements=sum(error.elements for error in errors), worst_share=worst / LIMIT)
