"""The cases for what production kernels choose their code by: the whole shape, the pointer and the request.

The series `sizes` varies the first. `calls` varies the other two and the thread count, on real layers' sizes.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, cycle, product
from typing import TypeVar

from bnaudit.cases.recipe import (
    ALL_STRIDES,
    AUTOGRAD_MODES,
    DENSE_LAYOUTS,
    FREEZABLE,
    PLAIN_SHAPE,
    SHARING_STRIDES,
    Recipe,
    StorageOffsets,
    Strides,
)
from bnaudit.cases.strides import CHANNEL_SLICES
from bnaudit.inputs import picking, shapes
from bnaudit.inputs.presets import Preset
from bnaudit.inputs.shapes import Shape

T = TypeVar("T")
SERIES = ("calls", "sizes")

_NEAR = 2  # |mean|/std at which a single dropped element shows
_FAR = 256  # and at which a one-pass variance or a 16-bit sum does
# In elements: on no boundary, on each narrower than a cache line, and on all.
_UNALIGNED, _PARTLY_ALIGNED, _ALIGNED = 1, (2, 4, 8), 128
STORAGE_OFFSETS = (_UNALIGNED, 3, *_PARTLY_ALIGNED, _ALIGNED)
THREAD_COUNTS = (2, 3, 4, 8)
FROZEN = tuple(names for count in (1, 2, 3, 4) for names in combinations(FREEZABLE, count))
_USUALLY_FROZEN = (("x",), ("weight", "bias"))  # a network's first layer, and fine-tuning


def _training(plain: Recipe, shape: Shape, offset: int) -> Recipe:
    """Drifting values give each block of a channel its own mean, so a block that is mishandled shows."""
    return plain.but(shape=shape, values="drifting", offset=offset, gradient="offset")


def _evaluating(plain: Recipe, shape: Shape) -> Recipe:
    return plain.but(shape=shape, offset=_NEAR, gradient="offset", training=False, running="matching")


def _in_both_modes(plain: Recipe, shape: Shape, offset: int = _NEAR) -> tuple[Recipe, Recipe]:
    return _training(plain, shape, offset), _evaluating(plain, shape)


def _mixed_shape(most_bits: int, *words: object) -> Shape:
    """A shape of any rank, with sizes on and beside the block sizes, and at most 2**most_bits elements."""
    rank = picking.pick((2, 3, 4, 4, 4, 5), *words, "rank")
    elements = 1 << picking.pick(range(most_bits - 6, most_bits + 1), *words, "elements")
    sizes = [1] * rank
    sizes[1] = picking.pick([c for c in shapes.WIDTHS if 4 * c <= elements], *words, "channels")
    others = sorted((axis for axis in range(rank) if axis != 1), key=lambda a: picking.number(*words, a))
    for left, axis in zip(range(len(others), 0, -1), others, strict=True):
        room = elements / math.prod(sizes)
        # The last axis takes what is left, and the others leave it some.
        least, most = (room / 2, room) if left == 1 else (0, max(2.0, room ** (1.5 / left)))
        fitting = [size for size in shapes.EXTENTS if least < size <= most]
        sizes[axis] = picking.pick(fitting or [max(1, int(room))], *words, "size", axis)
    if math.prod(sizes) == sizes[1]:
        sizes[0] = 2
    return tuple(sizes)


def _mixture(plain: Recipe, index: int, most_bits: int) -> Recipe:
    """A mixed shape, with each other axis at an unusual value now and then."""

    def pick(axis: str, options: Sequence[T]) -> T:
        return picking.pick(options, plain.seed, "dispatch", index, axis)

    def seldom(axis: str, usual: T, options: Sequence[T], one_in: int = 6) -> T:
        return usual if pick(f"odd {axis}", range(one_in)) else pick(axis, options)

    shape = _mixed_shape(most_bits, plain.seed, "dispatch", index)
    if index % 3 == 2:
        recipe = _evaluating(plain, shape).but(offset=pick("offset", (_NEAR, _FAR)))
    else:
        recipe = _training(plain, shape, pick("offset", (0, _NEAR, _FAR, _FAR)))
        recipe = recipe.but(running=seldom("running", "zero", ("absent", "matching", "initial"), 4))
    offsets = [StorageOffsets.uniform(offset) for offset in STORAGE_OFFSETS]
    return recipe.but(
        scale=seldom("scale", 0, (-8, 6), 4),
        weights=seldom("weights", "normal", ("absent", "absent", "initial", "negative", "zero"), 4),
        eps=seldom("eps", 1e-5, (1e-3, 1e-7)),
        momentum=seldom("momentum", 0.1, (0.01, 0.9, 1.0)),
        storage=seldom("storage", StorageOffsets(), offsets),
        frozen=seldom("frozen", (), (*_USUALLY_FROZEN, *_USUALLY_FROZEN, ("weight",), ("bias",))),
        autograd=seldom("autograd", "enabled", AUTOGRAD_MODES[1:], 3 if index % 3 == 2 else 10),
        threads=seldom("threads", 0, THREAD_COUNTS, 5),
    )


def _sizes(plain: Recipe, preset: Preset) -> Iterator[Recipe]:
    # The large cases also try threads and offsets, at no cost. An offset could turn an even one's path off.
    threaded, shifted = (
        plain.but(threads=THREAD_COUNTS[0]),
        plain.but(storage=StorageOffsets.uniform(_ALIGNED)),
    )
    for shape, called in zip((*shapes.EVEN_LARGE, *preset.huge_shapes), cycle((plain, threaded))):
        yield from _in_both_modes(called, shape, _FAR)
    for shape, called in zip(shapes.RAGGED_LARGE, cycle((threaded, plain, shifted))):
        yield from _in_both_modes(called, shape)
    for shape in shapes.PAST_16_BITS:
        yield from _in_both_modes(plain, shape)
    yield from (_mixture(plain, index, preset.mixed_size_bits) for index in range(preset.mixed_sizes))


def _usual_offsets(recipe: Recipe) -> Iterator[Recipe]:
    return (recipe.but(storage=StorageOffsets.uniform(offset)) for offset in (_UNALIGNED, _ALIGNED))


def _usual_calls(recipe: Recipe) -> Iterator[Recipe]:
    """The ways of calling that programs have most, each alone."""
    yield from _usual_offsets(recipe)
    yield from (recipe.but(frozen=names) for names in _USUALLY_FROZEN)
    yield recipe.but(autograd="no_grad")
    yield recipe.but(threads=THREAD_COUNTS[0])


def _storage_offsets(recipe: Recipe) -> Iterator[Recipe]:
    for tensor, offset in product(recipe.storage.fields(), (_UNALIGNED, _ALIGNED)):
        yield recipe.but(storage=StorageOffsets(**{tensor: offset}))
    yield from (recipe.but(storage=StorageOffsets.uniform(offset)) for offset in STORAGE_OFFSETS)


def _calls(plain: Recipe) -> Iterator[Recipe]:
    for shape in (PLAIN_SHAPE, shapes.VECTORISED):
        for recipe in _in_both_modes(plain, shape):
            yield from _storage_offsets(recipe)
            # A new layer's parameters equal its running statistics, and a graph optimiser may merge them.
            layers = recipe, recipe.but(weights="initial", running="initial")
            yield from (layer.but(autograd="no_grad") for layer in layers)
    for recipe in _in_both_modes(plain, shapes.CALLED_LARGE, _FAR):
        yield from _usual_calls(recipe)
    # With a variance near eps and 1/std far from 1, a fault in the use of either shows.
    for shape in shapes.LAYERS:
        for recipe in _in_both_modes(plain.but(scale=-8), shape):
            yield from (recipe, *_usual_calls(recipe))
    for shape, count in zip(shapes.THREADED, THREAD_COUNTS, strict=True):
        yield from (recipe.but(threads=count) for recipe in _in_both_modes(plain, shape))


def _real_strides(plain: Recipe) -> Iterator[Recipe]:
    """Each kind of strides at a real width, with itself and with each dense layout."""
    training, evaluating = _in_both_modes(plain, shapes.STRIDED_WIDE)
    for kind in ALL_STRIDES:
        pairs = ((kind, kind), *(pair for dense in DENSE_LAYOUTS for pair in ((kind, dense), (dense, kind))))
        mixes = [Strides(x, dy, x) for x, dy in pairs if x != dy or x not in DENSE_LAYOUTS]
        yield from (training.but(strides=strides) for strides in mixes)
        yield evaluating.but(strides=mixes[0])


def other_strides(recipe: Recipe) -> Strides:
    """A mix of strides that leaves the case's values as they are."""
    kinds = [kind for kind in ALL_STRIDES if kind not in SHARING_STRIDES]
    x = picking.pick((*kinds, *DENSE_LAYOUTS, *CHANNEL_SLICES), recipe.seed, "x")
    return Strides(
        x,
        picking.pick(
            [dy for dy in (x, *DENSE_LAYOUTS) if dy != x or x not in DENSE_LAYOUTS], recipe.seed, "dy"
        ),
        x,
    )


def dispatch_cases(
    plain: Recipe, preset: Preset, own_shapes: Sequence[Shape]
) -> Iterator[tuple[str, Recipe]]:
    """Each case with its series. `own_shapes` are the user's, which replace ours."""
    for shape in own_shapes:
        for recipe in _in_both_modes(plain, shape):
            yield from (("calls", called) for called in _usual_offsets(recipe))
    if not own_shapes:
        yield from (("calls", recipe) for recipe in _calls(plain))
        yield from (("calls", recipe) for recipe in _real_strides(plain))
        yield from (("sizes", recipe) for recipe in _sizes(plain, preset))
