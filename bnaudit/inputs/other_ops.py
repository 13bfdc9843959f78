"""Batch norm's cases, carried over to the other ops, and the few that only those have."""

import math
from collections.abc import Iterator

from bnaudit.cases.recipe import OUTLIER_FEATURES, PLAIN_SHAPE, Recipe
from bnaudit.inputs import picking, shapes
from bnaudit.inputs.presets import Preset
from bnaudit.inputs.shapes import Shape
from bnaudit.norms.ops import OPS, USUAL_GROUPS

TERMS = "terms"  # the series in which the sums for the parameters' gradients grow
WIDEST, _WIDEST_RAGGED = 1 << 16, 65521
# Scoring costs about a microsecond for each row, however short, so in a larger shape the samples repeat.
_MOST_DISTINCT_ROWS, _DISTINCT_SAMPLES = 1 << 18, 1021
_BY_N = (
    PLAIN_SHAPE,
    *shapes.MAP,
    *shapes.QUICK_MAP,
    shapes.RAGGED_LONG,
    shapes.RAGGED_LONGER,
    shapes.LONGEST,
)
_TERMS = (4, 64, 1024, 4096, 65536, 1_000_003, 1 << 20)
_HIDDEN_STATES = (
    (7, 768),
    (2, 16, 1024),
    (64, 4096),
    (3, 5, 5120),
    (3, 11008),
    (2, 2, 16384),
    (3, 32769),
    (4, 65535),
)
_GROUPED = (
    ((2, 320, 8, 8), 32),
    ((2, 30, 9, 7), 5),
    ((3, 21, 11), 3),
    ((5, 96), 6),
    ((1, 60, 5, 5, 3), 12),
    ((2, 77, 4, 4), 7),
)


def with_own_shape(recipe: Recipe, op: str, groups: int = 0) -> Recipe:
    """For a shape that is the op's already."""
    if OPS[op].spans_batch:
        return recipe
    moved = recipe.but(op=op, groups=groups or math.gcd(recipe.shape[1], USUAL_GROUPS))
    return moved.but(distinct=_DISTINCT_SAMPLES) if moved.rows > _MOST_DISTINCT_ROWS else moved


def with_n_of(recipe: Recipe, op: str, shape: Shape) -> Recipe:
    """With the rows that a batch norm has on this shape, as long as the op's can be."""
    moved = with_own_shape(recipe, op).but(distinct=recipe.distinct).like(shape)
    if not OPS[op].has_channels and moved.n > WIDEST:
        return moved.resized(moved.rows, _WIDEST_RAGGED if moved.n % 2 else WIDEST)
    return moved


def carried_over(recipe: Recipe, op: str) -> Recipe:
    """A case that is about n keeps that. One that is about its shape keeps its sizes."""
    shape, over = recipe.shape, OPS[op].over
    if OPS[op].spans_batch or shape in _BY_N:
        return with_n_of(recipe, op, shape)
    if over == "last axis":
        # Mostly the channels are the features, as in a network. Otherwise the longest axis is.
        longest = max(range(len(shape)), key=lambda axis: shape[axis] * (shape[axis] < 2 * WIDEST))
        last = longest if recipe.elements < 1 << 12 or not picking.number(shape) % 4 else 1
        shape = (*shape[:last], *shape[last + 1 :], shape[last])
        if len(shape) == 4 and picking.number(shape, "rank") % 4:
            shape = (shape[0] * shape[1], *shape[2:])
    elif over == "image" and math.prod(shape[2:]) == 1:
        shape = (1, shape[1], shape[0], *shape[3:])
    divisors = [d for d in range(1, min(shape[1], 1024) + 1) if not shape[1] % d and d < math.prod(shape[1:])]
    return recipe.but(op=op, shape=shape, groups=picking.pick(divisors or [1], shape, "groups"))


def with_terms(recipe: Recipe, count: int) -> Recipe:
    """Short rows, and about so many terms in the gradient of each parameter. They share a sign."""
    recipe, n = recipe.but(gradient="offset"), 16 if count <= 1 << 16 else 4
    if not OPS[recipe.op].has_channels:
        return recipe.resized(count, n)
    image = (2, 2) if count < 64 else (4, 4)
    return recipe.but(shape=(-(-count // math.prod(image)), 4, *image), groups=2)


def own_cases(plain: Recipe, preset: Preset) -> Iterator[tuple[str, Recipe]]:
    """`plain` is of the op already."""
    yield from ((TERMS, with_terms(plain, count)) for count in _TERMS if count <= preset.most_terms)
    for rows, n in ((4, 105), (16, 1024)):
        outlying = plain.resized(rows, n).but(values=OUTLIER_FEATURES)
        yield from (("cover", outlying.but(scale=scale)) for scale in (-8, 0, 4))
    shaped = {"last axis": [(shape, 0) for shape in _HIDDEN_STATES], "group": _GROUPED}.get(
        OPS[plain.op].over, ()
    )
    for shape, groups in shaped:
        drifting = plain.but(shape=shape, groups=groups, values="drifting", gradient="offset")
        yield from (("sizes", drifting.but(offset=offset)) for offset in (2, 256))
