"""The cases that a new baseline holds: the quick grid, less those that show nothing new."""

import math
from collections.abc import Callable, Hashable, Iterator

from bnaudit.cases.calls import SMALLER_BATCHES
from bnaudit.cases.recipe import (
    DENSE_LAYOUTS,
    LAYOUTS,
    SHARING_STRIDES,
    TENSOR_STRIDES,
    TYPICAL_OFFSET,
    Recipe,
)
from bnaudit.inputs import call_options, further_calls
from bnaudit.inputs.grid import as_given, grid
from bnaudit.inputs.production_cases import SERIES
from bnaudit.inputs.shapes import LAYERS
from bnaudit.results import PathInfo, Plan

# Past 2,048 an fp16 count stalls, and past 65,504 it overflows.
_N_EDGES = (1, 16, 2048, 65504)
_CHANNEL_EDGES = (8, 64, 1024)
_LARGE, _MOST_IN_16_BITS = 1 << 17, 65535
_LOOK_ALIKES = (*DENSE_LAYOUTS, "unsqueezed", "ambiguous")


def _value_traits(recipe: Recipe) -> Iterator[Hashable]:
    mode, is_far = recipe.training, recipe.offset > TYPICAL_OFFSET
    length = sum(recipe.n > edge for edge in _N_EDGES)
    width = sum(recipe.channels > edge for edge in _CHANNEL_EDGES)
    is_long = length == len(_N_EDGES)
    yield "axes", tuple(size == 1 for size in recipe.shape)
    yield "n", recipe.n.bit_length() // 2, recipe.n % 8 == 0
    yield "channels", width, min(recipe.channels % 16, 2)
    yield "offset", recipe.offset.bit_length() // 3, 0 if is_long else min(length, 2)
    yield "values", recipe.values, is_long, is_far and not is_long
    yield "weights", recipe.weights, mode and recipe.weights == "absent"
    yield "running", recipe.running, mode
    yield "momentum", recipe.momentum
    yield "gradient", recipe.gradient
    yield "gradient scale", round(recipe.gradient_scale / 20), recipe.gradient_scale > 0 and recipe.scale > 0
    yield "eps", recipe.eps, recipe.scale < -8
    yield "magnitude", round(recipe.scale / 8), mode
    yield "spread", recipe.spread
    # A layout, a kind of parameters and a mode each tend to have code of their own.
    yield "branch", recipe.layout, recipe.params, mode, mode and is_far
    yield "length", recipe.layout, length, is_long and is_far
    yield "width", recipe.layout, width
    yield "extent", recipe.layout, round(recipe.scale / 24)
    yield "range", recipe.layout, recipe.range
    yield from _traits_across_rows(recipe)


def _stride_traits(recipe: Recipe) -> Iterator[Hashable]:
    strides = recipe.strides
    yield "vectors", strides.parameters, strides.running
    if not recipe.training:
        yield "x in eval", strides.x in SHARING_STRIDES, strides.x in _LOOK_ALIKES
    elif (TENSOR_STRIDES.index(strides.dy) - TENSOR_STRIDES.index(strides.x)) % len(TENSOR_STRIDES) == 1:
        yield "x and dy", strides.x  # one diagonal of the pairs holds every kind of each
    if strides.x != strides.dy and strides.x in _LOOK_ALIKES and strides.dy in _LOOK_ALIKES:
        if recipe.shape[0] == 1:
            yield "look-alikes", strides.x, strides.dy
        if 1 in recipe.shape and strides.x in DENSE_LAYOUTS and strides.dy in DENSE_LAYOUTS:
            yield "size-1 axis", recipe.shape, strides.x


def _dispatch_traits(recipe: Recipe) -> Iterator[Hashable]:
    """What a kernel may choose its code by, within the branch for a layout and a mode."""
    branch, is_large = (recipe.layout, recipe.training), recipe.elements >= _LARGE
    shifted = {name: offset % 8 == 0 for name, offset in recipe.storage.nonzero().items()}
    yield "storage", recipe.training, *shifted.items()
    x, dy = recipe.strides.x, recipe.strides.dy
    yield from (
        ("real x", x),
        ("real dy", dy),
        ("real pair", x, dy) if x in DENSE_LAYOUTS and dy in DENSE_LAYOUTS else (),
    )
    if recipe.shape in LAYERS:
        yield "layer", recipe.shape, recipe.training, recipe.frozen == ("x",), recipe.autograd
    yield "eps", recipe.eps, recipe.training
    yield "autograd", recipe.autograd, recipe.training, recipe.weights == "initial"
    yield "threads", recipe.threads
    yield from ((axis, branch, is_large) for axis in recipe.call_axes)
    if is_large:
        yield "rank", branch, len(recipe.shape)
        yield "width", branch, recipe.channels % 8 == 0, recipe.channels >= 64, recipe.n % 8 == 0
    yield from (
        ("long axis", branch, axis, len(recipe.shape) == 4)
        for axis, size in enumerate(recipe.shape)
        if size > _MOST_IN_16_BITS
    )
    yield "block", recipe.layout, math.gcd(recipe.channels, 256), recipe.n >= 4096
    yield "length", recipe.layout, recipe.n.bit_length() // 2, recipe.channels % 8 == 0
    yield from _traits_across_rows(recipe)


def _further_traits(recipe: Recipe) -> Iterator[Hashable]:
    kind = recipe.sequence, recipe.follow_up, recipe.nan_around, recipe.omitted, recipe.normalized_axes
    yield kind, recipe.training
    yield kind, recipe.layout
    if recipe.follow_up == SMALLER_BATCHES:
        yield kind, recipe.shape


def _traits_across_rows(recipe: Recipe) -> Iterator[Hashable]:
    """The other ops have a second length, and may have groups."""
    if not recipe.grouping.spans_batch:
        yield "terms", recipe.terms.bit_length() // 2, recipe.params, recipe.gradient == "offset"
        yield "groups", *(min(size, 2) + size.bit_count() // 2 for size in recipe.grouping.view[1:3])


def gate_cases(path: PathInfo, plan: Plan) -> list[Recipe]:
    """Choose the cases for a new baseline.

    A trait is a coincidence that a fault may need, and a case is kept if it is the first to have one.

    The grid goes from plain cases to mixed ones, so no trait is left to a case where another could mask it.
    """
    variants: dict[Recipe, list[Recipe]] = {}
    kinds: dict[Recipe, Callable[[Recipe], Iterator[Hashable]]] = {}
    of_series = dict.fromkeys(SERIES, _dispatch_traits) | {
        call_options.SERIES: call_options.pairs_in,
        further_calls.SERIES: _further_traits,
    }
    for point in grid(plan.but(layouts=LAYOUTS)):
        values = point.recipes[0].but(params="fp32")
        if point.series in of_series:
            kinds.setdefault(values, of_series[point.series])
        elif len(point.recipes) == 1 and not plan.shapes:
            kinds[values] = _stride_traits
        else:
            kinds.setdefault(values, _value_traits)
        if recipes := [recipe for recipe in as_given(point, path, plan) if recipe.layout in plan.layouts]:
            variants.setdefault(values, []).extend(recipes)
    chosen, seen = list[Recipe](), set[Hashable]()
    for values, recipes in variants.items():
        first = len(chosen) % len(recipes)  # the layouts and kinds of parameters take turns
        for recipe in recipes[first:] + recipes[:first]:
            traits = set(kinds[values](recipe))
            if plan.shapes:  # users' own shapes are all wanted, however alike
                traits.add((recipe.shape, recipe.layout, recipe.training, recipe.offset > TYPICAL_OFFSET))
            if not traits <= seen:
                chosen.append(recipe)
                seen |= traits
    return chosen
