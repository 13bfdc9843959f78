"""The cases that are past what an index or a launch grid can hold. Their values repeat, to be cheap."""

import math
from collections.abc import Iterator

from bnaudit.cases.recipe import Recipe
from bnaudit.inputs.presets import Preset
from bnaudit.norms.ops import OPS

SERIES = "huge"
DISTINCT = 17  # a prime, so that an index that wraps around meets other values
_PAST = 5  # samples or channels beyond the limit


def _with_rows(plain: Recipe, rows: int) -> Recipe:
    """For a batch norm, so many samples."""
    op = OPS[plain.op]
    if op.spans_batch:
        return plain.but(shape=(rows + _PAST, 2, 1, 1), period=DISTINCT)
    if not op.has_channels:
        return plain.but(shape=(rows + _PAST, 1, 3))
    return plain.but(shape=(rows // 2 + _PAST, 2, 1, 3), groups=2)


def _with_elements(plain: Recipe, elements: int) -> Recipe:
    sizes = [32, 32, 32, 32] if OPS[plain.op].has_channels else [1, 8, 4096]
    axis = plain.grouping.independent_axis
    sizes[axis] = elements * sizes[axis] // math.prod(sizes) + _PAST
    return plain.but(shape=tuple(sizes), groups=8 * OPS[plain.op].has_groups)


def huge_cases(plain: Recipe, preset: Preset) -> Iterator[Recipe]:
    """`plain` is of the plan's op."""
    plain = plain.but(distinct=DISTINCT, offset=2)
    if preset.past_rows:
        yield _with_rows(plain, preset.past_rows)
    if preset.past_elements:
        yield _with_elements(plain, preset.past_elements)
