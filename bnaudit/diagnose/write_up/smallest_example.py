"""The smallest input that shows a symptom, and still for the same cause."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from random import Random
from typing import Any, TypeVar

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample

from bnaudit.cases.recipe import COUNTED_RANGES, Recipe
from bnaudit.diagnose.lab import Lab, with_row_count
from bnaudit.diagnose.symptom import Symptom
from bnaudit.inputs.hypothesis_runs import HOME, settings_for
from bnaudit.norms.outputs import is_gradient

_PERIODS = (1, 2, 3, 5, 8, 13, 31)
_SPELLED_OUT = 64  # elements
_OTHER_SEEDS = 16
_QUICK, _TRIES, _TRIES_IF_SLOW = 1 << 14, 20, 4  # elements; and Hypothesis's own tries, after bisection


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

    tries = _TRIES if own.elements <= _QUICK else _TRIES_IF_SLOW
    rungs = shrink([*sizes, *axes.values()], lambda rungs: bool(shows(built(rungs))), own.seed, tries)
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


T = TypeVar("T")


class _EnoughShrinking(BaseException):
    """Stops shrinking, which Hypothesis cannot limit. It would take an Exception for a failing example."""


def shrink(
    ladders: Sequence[Sequence[T]], still_fails: Callable[[list[T]], bool], seed: int, most_tries: int
) -> list[T]:
    """One rung of each ladder, as low as Hypothesis can get while `still_fails`. It does at the top."""
    # Bisecting each ladder first is far cheaper, and leaves Hypothesis the gains that need several at once.
    tops = [ladder[-1] for ladder in ladders]
    shortened = []
    for index, ladder in enumerate(ladders):

        def fails_at(rung: T, index: int = index) -> bool:
            return still_fails([*tops[:index], rung, *tops[index + 1 :]])

        lowest = 0 if fails_at(ladder[0]) else bisect_left(ladder, True, 1, len(ladder) - 1, key=fails_at)
        tops[index] = ladder[lowest]
        shortened.append(ladder[: lowest + 1])
    best, tries = [len(ladder) - 1 for ladder in shortened], count()

    def rungs_at(indices: Sequence[int]) -> list[T]:
        return [ladder[i] for i, ladder in zip(indices, shortened, strict=True)]

    def fails(drawn: tuple[int, ...]) -> bool:
        nonlocal best
        if next(tries) == most_tries:
            raise _EnoughShrinking
        # Most draws land past the top rung and are held there, so Hypothesis starts from the known failure.
        indices = [min(i, len(ladder) - 1) for i, ladder in zip(drawn, shortened, strict=True)]
        if failed := still_fails(rungs_at(indices)):
            best = min(best, indices)
        return failed

    draws = st.tuples(*(st.integers(0, 8 * (len(ladder) - 1)) for ladder in shortened))
    with HOME.elsewhere(), suppress(NoSuchExample, Flaky, _EnoughShrinking):
        hypothesis.find(
            draws, fails, settings=settings_for(20, Phase.generate, Phase.shrink), random=Random(seed)
        )
    return rungs_at(best)
