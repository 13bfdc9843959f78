"""The smallest input that shows a symptom, and still for the same cause."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from bnaudit.cases.recipe import COUNTED_RANGES, Recipe
from bnaudit.diagnose.lab import Lab, with_row_count
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import is_gradient

_PERIODS = (1, 2, 3, 5, 8, 13, 31)
_SPELLED_OUT = 64  # elements
_OTHER_SEEDS = 16


def _up_to(size: int, least: int = 1) -> list[int]:
    powers = (rung for exponent in range(size.bit_length()) for rung in (1 << exponent, (1 << exponent) + 1))
    return sorted({size, *(rung for rung in (least, 3, *powers) if least <= rung < size)})


def _toward_zero(exponent: int) -> list[int]:
    return list(range(exponent + 1) if exponent >= 0 else range(0, exponent - 1, -1))


def smallest(lab: Lab, start: Symptom, keeps_cause: Callable[[Symptom], bool]) -> Symptom:
    own = start.recipe
    axes: dict[str, Sequence[Any]] = {
        "offset": _up_to(own.offset, 0),
        "scale": _toward_zero(own.scale),
        "spread": _toward_zero(own.spread),
        "gradient_scale": _toward_zero(own.gradient_scale),
        "weights": list(dict.fromkeys(("initial", own.weights))) if own.weights != "absent" else ["absent"],
    }
    known = sorted({each.shape for each in (*lab.on_plain_shapes(own), own)}, key=math.prod)
    sizes: list[Sequence[Any]] = [known[: known.index(own.shape) + 1]]
    if not lab.path.compiles:
        sizes = [_up_to(size) for size in own.shape]
        if own.groups:  # so that the channels stay a multiple of the groups
            sizes[1], axes["groups"] = _up_to(own.channels // own.groups), _up_to(own.groups)

    def built(rungs: list[Any]) -> Recipe:
        shape, values = rungs[: len(sizes)], rungs[len(sizes) :]
        changes = dict(zip(axes, values, strict=True))
        if lab.path.compiles:
            return own.but(shape=shape[0], **changes)
        return own.but(shape=(shape[0], shape[1] * changes.get("groups", 1), *shape[2:]), **changes)

    def shows(recipe: Recipe) -> Symptom | None:
        if recipe == own:
            return start
        if (recipe.n == 1 and own.n > 1) or recipe.range not in COUNTED_RANGES:
            return None
        seen = start.as_bad_in(lab.measure(recipe))
        return seen if seen and seen.is_non_finite == start.is_non_finite and keeps_cause(seen) else None

    rungs = shrink([*sizes, *axes.values()], lambda rungs: bool(shows(built(rungs))))
    best = shows(built(rungs)) or start
    if best.recipe.rows > 2 and best.recipe.n <= _SPELLED_OUT and not lab.path.compiles:
        # Many channels may only be there to give one the right values, which another seed can do too.
        two = with_row_count(best.recipe, 2)
        best = next(filter(None, (shows(two.but(seed=seed)) for seed in range(_OTHER_SEEDS))), best)
    is_spelled_out = best.recipe.values == "constant" and not is_gradient(start.output)
    if best.recipe.elements > _SPELLED_OUT and not is_spelled_out:  # a repeated pattern fits in a script
        repeating = (
            best.recipe.but(period=p, seed=seed) for p in _PERIODS for seed in (own.seed, own.seed + 1)
        )
        best = next(
            (
                seen
                for recipe in repeating
                if recipe.period < max(recipe.n, recipe.terms) and (seen := shows(recipe))
            ),
            best,
        )
    return best


def shrink(ladders: Sequence[Sequence[Any]], still_fails: Callable[[list[Any]], bool]) -> list[Any]:
    """One rung of each ladder, as low as bisection gets while `still_fails`. It does at the top."""
    rungs = [ladder[-1] for ladder in ladders]
    for index, ladder in [*enumerate(ladders)] * 2:  # one may come down only once another has

        def fails_at(rung: Any, index: int = index) -> bool:
            return still_fails([*rungs[:index], rung, *rungs[index + 1 :]])

        top = ladder.index(rungs[index])
        rungs[index] = ladder[0 if fails_at(ladder[0]) else bisect_left(ladder, True, 1, top, key=fails_at)]
    return rungs
