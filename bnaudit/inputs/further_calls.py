"""The cases with more to them than one call: sequences, NaN in or next to a tensor, and equal bits."""

from collections.abc import Iterator
from itertools import product

from bnaudit.cases.calls import (
    EMPTY_BATCH,
    NON_FINITE,
    RESIZING,
    SAME_CALL,
    SEQUENCES,
    SMALLER_BATCHES,
    SMALLER_SIZES,
)
from bnaudit.cases.case import INPUTS
from bnaudit.cases.recipe import PARAMETERS, Recipe
from bnaudit.inputs import shapes
from bnaudit.inputs.call_options import Changes, covering
from bnaudit.inputs.other_ops import carried_over
from bnaudit.norms.ops import BATCH_NORM, OPS

SERIES = "further"

_KINDS: list[Changes] = [
    *({"sequence": name} for name in SEQUENCES),
    *({"follow_up": name} for name in (*NON_FINITE, EMPTY_BATCH)),
    {"nan_around": INPUTS},
]
_MODES: list[Changes] = [{}, {"training": False}]
_SHAPES = (shapes.VECTORISED, (5, 33), (4, 70, 9), (6, 17, 3, 11), (8, 48, 14, 14))
_TALL_AND_WIDE = ((1, 65_544, 2, 3), (8, 6, 32, 48))  # where a kernel has other code for its sums
_SUMMED_IN_PARTS = (shapes.CALLED_LARGE, (1030, 250))  # where threads or atomics share a sum
# Batches on either side of the sizes at which kernels split a row otherwise.
_BATCHES_OF_ROWS = ((300, 1, 4096), (1100, 1, 768), (40, 1, 16384), (67, 3, 1000), (8200, 1, 128))
_BATCHES_OF_IMAGES = ((260, 4, 32, 32), (40, 8, 64, 32), (67, 6, 13, 11), (2100, 2, 16, 16))


def changes_shape(recipe: Recipe) -> bool:
    return recipe.sequence in RESIZING or recipe.follow_up in (EMPTY_BATCH, SMALLER_BATCHES)


def other_calls(recipe: Recipe) -> list[Recipe]:
    """The calls of another size or mode that go with a case, each as a case of its own."""
    alone, (batch, *rest) = recipe.but(sequence="", follow_up=""), recipe.shape
    if recipe.follow_up == SMALLER_BATCHES:
        return [alone.but(shape=(size, *rest)) for size in SMALLER_SIZES if size < batch]
    if recipe.sequence == "after_other_mode" and recipe.running != "absent":
        return [alone.but(training=not recipe.training)]
    if recipe.sequence not in RESIZING:
        return []
    sizes, axis = list(recipe.shape), 0
    if recipe.sequence == "after_other_size" and len(sizes) > 2:
        axis = -1 if OPS[recipe.op].has_channels else 1
    sizes[axis] = min(2, batch) if recipe.sequence == "after_shorter" else 3 * sizes[axis]
    return [alone.but(shape=tuple(sizes))]


def _in_shape(recipe: Recipe, shape: tuple[int, ...]) -> Recipe:
    """As the op gets a batch norm's case of that shape."""
    return carried_over(recipe.but(op=BATCH_NORM, shape=shape, groups=0), recipe.op)


def _smaller_batches(recipe: Recipe) -> Recipe:
    """A mean far from 0 makes the last bit of a sum show in 16 bits. Only eval has no sum over the batch."""
    return recipe.but(follow_up=SMALLER_BATCHES, offset=16, training=not OPS[recipe.op].spans_batch)


def further_cases(plain: Recipe, *, is_own_shape: bool) -> Iterator[Recipe]:
    """`plain` is of the plan's op, and has the user's shape if there is one."""
    op = OPS[plain.op]
    plain = plain.but(values="drifting", offset=2, gradient="offset", running="matching")
    for mode in _MODES:
        yield from (plain.but(**mode, **kind) for kind in (*_KINDS, {"follow_up": SAME_CALL}))
    if is_own_shape:
        yield from [_smaller_batches(plain)] if plain.shape[0] > 1 else []
        return
    arguments: list[Changes] = [{"omitted": name} for name in PARAMETERS if op.centred]
    arguments += [] if op.has_channels else [{"normalized_axes": 2}]
    for recipe, changes in product([plain, *(plain.like(shape) for shape in _TALL_AND_WIDE)], arguments):
        yield recipe.but(**changes)
    sizes: list[Changes] = [{"shape": shape} for shape in _SHAPES]
    for changes in covering([_KINDS, _MODES, [{}, {"weights": "absent"}], sizes], 2):
        yield _in_shape(plain, changes.pop("shape")).but(**changes)
    for shape, mode in product(_SUMMED_IN_PARTS, _MODES):
        yield _in_shape(plain, shape).but(**mode, follow_up=SAME_CALL, threads=2)
    for index, shape in enumerate(_BATCHES_OF_IMAGES if op.has_channels else _BATCHES_OF_ROWS):
        batch = _smaller_batches(plain.but(shape=shape, groups=2 * op.has_groups))
        yield batch.but(autograd="enabled" if index == 2 else "no_grad", threads=2 * (index == 1))
