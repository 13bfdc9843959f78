"""Inputs that differ from one in a single respect. Where the failure goes with that, it is a condition."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bnaudit.cases.calls import NON_FINITE, SEQUENCES
from bnaudit.cases.recipe import (
    ALL_STRIDES,
    COUNTED_RANGES,
    DENSE_LAYOUTS,
    PARAMETERS,
    PLAIN_CALL,
    WEIGHTS,
    Recipe,
    StorageOffsets,
    Strides,
)
from bnaudit.diagnose.lab import CHEAP, Lab, with_row_count
from bnaudit.inputs.grid import fitted, largest_offset_exponent, scales
from bnaudit.inputs.shapes import Shape
from bnaudit.norms.ops import split
from bnaudit.results import Measurement

_EDGES = (2, 3, *(size + step for size in (1 << e for e in range(2, 18)) for step in (-1, 0, 1)))
_LARGEST_REPEAT = 16 * CHEAP  # elements: past any neighbour of a small input
_FIRST_EDGES = (4, 32, 257, 4096, 8193)  # of n: enough to show which way it matters


def _with_n(shape: Shape, n: int, rank: int) -> Shape:
    batch, *image = split(n, rank - 1)
    return batch, shape[1], *image


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _near_shapes(shape: Shape) -> Iterator[Shape]:
    batch, channels, *image = shape
    n, rank = batch * math.prod(image), len(shape)
    for axis, size in enumerate(shape):
        sizes = (1, size // 2, size + 1, -(-size // 8) * 8, *((64, 257) if axis < 2 else ()))
        yield from (_resized(shape, axis, other) for other in sizes)
    for other in range(2, 6):
        yield _with_n(shape, n, other)
        if other > 2:
            yield batch, channels, *split(n // batch, other - 2)
    yield from ((*shape, 3), (*shape[:-1], shape[-2]), tuple(max(size, 2) for size in shape))
    yield from ((n, channels, *[1] * len(image)), (1, channels, *split(n, max(len(image), 1))))
    yield from (_with_n(shape, edge, rank) for edge in _FIRST_EDGES)


def _far_shapes(shape: Shape) -> Iterator[Shape]:
    batch, channels, *image = shape
    n, rank = batch * math.prod(image), len(shape)
    for edge in _EDGES:
        yield _with_n(shape, edge, rank)
        for axis, size in enumerate(shape):
            yield _resized(shape, axis, edge)
            # Another axis makes up for it, which tells n, or x.numel(), from one size.
            other = rank - 1 if axis == 0 else 0
            yield _resized(_resized(shape, axis, edge), other, -(-shape[other] * size // edge))
        if image:
            yield batch, channels, *split(edge, len(image))
            yield -(-n // edge), channels, *split(edge, len(image))
    for axis, size in enumerate(shape):
        yield from (_resized(shape, axis, size + step) for step in (-1, 2, 4, 8, 16, 32, 64))


def _other_lengths(own: Recipe, edges: Sequence[int]) -> Iterator[Shape]:
    """Longer and shorter rows, and more and fewer of them, with and without the other making up for it."""
    for edge in edges:
        yield _resized(own.shape, len(own.shape) - 1, edge)
        yield with_row_count(own, edge).shape
        yield _resized(with_row_count(own, max(own.elements // edge, 1)).shape, len(own.shape) - 1, edge)


def _layouts(own: Recipe, is_thorough: bool) -> Iterator[Strides]:
    strides = own.strides
    for name in ALL_STRIDES if is_thorough else (*DENSE_LAYOUTS, "stepped", "transposed"):
        yield strides.but(x=name, dy=name, z=name)
        yield from (strides.but(x=name), strides.but(dy=name))
    for name in ("contiguous", "stepped"):
        yield from (strides.but(parameters=name), strides.but(running=name))


def _changes(lab: Lab, own: Recipe, is_thorough: bool) -> Iterator[dict[str, Any]]:
    # Only fp32 beyond what the user chose: a narrower dtype could send a kernel past the end of a tensor.
    for dtype in dict.fromkeys((*lab.plan.dtypes, "fp32")):
        yield from (
            {"dtype": dtype, "params": params}
            for params in dict.fromkeys(("fp32", *lab.plan.params_for(dtype)))
        )
    yield {"training": not own.training, "running": "matching"}
    yield from ({"running": running} for running in ("matching", "zero"))
    if own.training:
        yield {"running": "absent"}
    yield from ({"weights": weights} for weights in WEIGHTS)
    yield {"weights": "absent", "running": "absent" if own.training else own.running}
    given = {"weights": "normal"} if own.weights == "absent" else {}
    yield from ({"omitted": name, **given} for name in ("", *PARAMETERS) if lab.op.centred)
    yield from ({axis: PLAIN_CALL[axis]} for axis in own.call_axes)
    yield from ({"sequence": name} for name in SEQUENCES if own.sequence)
    yield from ({"follow_up": name} for name in NON_FINITE if own.follow_up in NON_FINITE)
    yield from ({"strides": strides} for strides in _layouts(own, is_thorough))
    yield from ({"storage": StorageOffsets.uniform(offset)} for offset in (0, 1, 128))
    for tensor in own.storage.nonzero():
        yield from ({"storage": own.storage.but(**{tensor: offset})} for offset in (0, 128))
    yield from ({"frozen": names} for names in ((), ("x",), ("weight",), ("bias",), ("weight", "bias")))
    yield from ({"autograd": mode} for mode in ("enabled", "no_grad"))
    yield from ({"threads": threads} for threads in (0, 2))
    yield from ({"eps": eps} for eps in (1e-12, 1e-8, 1e-6, 1e-5, 1e-3, 0.1))
    yield from ({"momentum": momentum} for momentum in (0.01, 0.1, 0.5, 0.9, 1.0))
    yield from ({"values": values} for values in ("normal", "drifting", "constant", "outlier_last"))
    yield {"values": "normal", "offset": 0}
    step, exponents = 1 if is_thorough else 4, scales(own.dtype)
    yield from ({"offset": 1 << e} for e in range(0, largest_offset_exponent(own.dtype), step))
    yield from ({"scale": e, "spread": 0} for e in exponents if e % step == 0)
    yield from ({"gradient_scale": e} for e in range(-24, 15) if e % (2 * step) == 0)
    shapes = (*_near_shapes(own.shape), *(_far_shapes(own.shape) if is_thorough else ()))
    if not own.grouping.spans_batch:
        shapes += tuple(_other_lengths(own, _EDGES if is_thorough else _FIRST_EDGES))
        yield from ({"groups": count} for count in (1, 2, 3, 4, own.channels) if own.groups)
    largest = max(2 * own.elements, 4 * CHEAP)
    yield from (
        {"shape": shape}
        for shape in shapes
        if min(shape) > 0 and len(shape) <= 5 and math.prod(shape) <= largest
    )


def neighbours(lab: Lab, own: Recipe, *, is_thorough: bool) -> list[Recipe]:
    """A hundred or so; or if thorough, several hundred, to choose from."""
    return lab.once(("neighbours", own, is_thorough), lambda: _neighbours(lab, own, is_thorough))


def _neighbours(lab: Lab, own: Recipe, is_thorough: bool) -> list[Recipe]:
    changed = (own.but(**change) for change in _changes(lab, own, is_thorough))
    recipes = dict.fromkeys(lab.plan.with_its_threads(lab.fitted(fitted(recipe))) for recipe in changed)
    usable = (r for r in recipes if r != own and r.n > 1 and r.range in COUNTED_RANGES)
    return [recipe for recipe in usable if lab.can_run(recipe) and lab.is_quick(recipe)]


def repetitions(lab: Lab, own: Recipe) -> Iterator[list[Recipe]]:
    """For each axis, the input with that axis 2, 4, 8 and more times as long. Groups may grow or multiply."""
    factors = [1 << e for e in range(1, (_LARGEST_REPEAT // own.elements).bit_length())]
    for axis, size in enumerate(own.shape):
        series = [own.but(shape=_resized(own.shape, axis, size * factor)) for factor in factors]
        yield [recipe for recipe in series if lab.can_run(recipe)]
        if own.groups and axis == 1:
            yield [r.but(groups=own.groups * r.channels // size) for r in series if lab.can_run(r)]


def repeated(lab: Lab, own: Recipe, larger: Recipe) -> Measurement | None:
    """One of `repetitions`, on the very values of `own`. Each mean and variance stays as it was."""

    def measured() -> Measurement | None:
        case = lab.values(own)
        axis = next(axis for axis, size in enumerate(own.shape) if size != larger.shape[axis])
        size, places = own.shape[axis], np.arange(larger.shape[axis])
        index = places % size if larger.groups > own.groups else places * size // len(places)
        is_of_parameters = axis == lab.op.axis % len(own.shape)
        tensors = {
            name: tensor.take(index, axis if tensor.ndim > 1 else 0)
            for name, tensor in case.tensors().items()
            if tensor.ndim > 1 or is_of_parameters
        }
        seen = lab.observe([larger], values=replace(case.with_tensors(tensors), groups=larger.groups))
        return seen[0].measurement if seen else None

    return lab.once(("repeated", own, larger), measured)
