"""An exact value, and how far a sound kernel's version of it may be from that."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from bnaudit.floats.formats import FP32
from bnaudit.results import LIMIT

# What fp32 arithmetic may cost, as a share of the size of its terms.
OF_ONE_STEP = 8 * FP32.unit_roundoff  # an addition, a product or a quotient, in any arrangement
OF_MANY_STEPS = LIMIT * FP32.unit_roundoff  # a sum of any length, or a function such as exp
TINY = FP32.smallest_normal  # anything smaller may be flushed to zero


_BLOCK = {"cpu": 1 << 19}  # elements, whose temporaries stay in the cache
_BLOCK_ON_A_DEVICE = 1 << 22
_EXPONENT_BITS = 0x7F800000

Index = tuple[slice, ...]


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def is_discrete(dtype: torch.dtype) -> bool:
    """Whether a cast to it is part of the formula, as quantisation is, and not a rounding to be spared."""
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def binade(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The power of two that sets the spacing of `dtype`, at these fp32 magnitudes."""
    floored = size.clamp_min(torch.finfo(dtype).tiny)
    return floored.view(torch.int32).bitwise_and_(_EXPONENT_BITS).view(torch.float32)


def half_ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    return binade(size, dtype).mul_(torch.finfo(dtype).eps / 2)


def overflow_threshold(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.max + 2.0 ** math.floor(math.log2(info.max)) * info.eps / 2


def plus(*terms: Tensor | None) -> Tensor | None:
    """None stands for zeros."""
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


class Bounded(NamedTuple):
    """The bounds are in fp32, and None where they are 0 throughout."""

    value: Tensor  # in float64; or in the tensor's own dtype, if that holds it exactly
    arithmetic: Tensor | None = None  # what computing in fp32 may cost
    rounding: Tensor | None = None  # and what the reference's own roundings to 16 bits may
    stored: torch.dtype | None = None  # a 16-bit format whose rounding of this value is not yet counted
    eager: Tensor | None = None  # the value as PyTorch computes it

    @property
    def is_exact(self) -> bool:
        return self.arithmetic is None and self.rounding is None

    @property
    def total(self) -> Tensor | None:
        return plus(self.arithmetic, self.rounding)

    @property
    def size(self) -> Tensor:
        return self.value.float().abs()

    def each(self, change: Callable[[Tensor], Tensor]) -> "Bounded":
        value, arithmetic, rounding, eager = (
            None if part is None else change(part) for part in (*self[:3], self.eager)
        )
        assert value is not None
        return Bounded(value, arithmetic, rounding, self.stored, eager)

    def within(self, index: Index) -> "Bounded":
        """The part that broadcasts to this block of a result."""
        if not index or not self.value.ndim:
            return self
        pairs = zip(index[-self.value.ndim :], self.value.shape, strict=True)
        own = tuple(part if size > 1 else slice(None) for part, size in pairs)
        return self.each(lambda tensor: tensor[own])

    def widened(self) -> "Bounded":
        """With floats in float64."""
        return self._replace(value=self.value.double()) if self.value.is_floating_point() else self

    def as_read(self) -> "Bounded":
        """With the rounding to its own format counted. An exact element has none."""
        if self.stored is None or (total := self.total) is None:
            return self
        size = self.size.add_(total)
        cost, top = half_ulp(size, self.stored).mul_(total.sign()), overflow_threshold(self.stored)
        if size.numel() and not float(size.amax()) < top:
            cost = cost.masked_fill(size >= top, math.inf).masked_fill_(~self.value.isfinite(), 0.0)
        return self._replace(rounding=plus(self.rounding, cost), stored=None)

    def moved(self, sign: int, bound: Tensor | None) -> Tensor:
        """The value at one end of a bound."""
        if bound is None:
            return self.value
        if self.value.dtype == torch.bool:
            return self.value | (bound > 0) if sign > 0 else self.value & (bound == 0)
        return torch.add(self.value.double(), bound, alpha=sign).to(self.value.dtype)


def is_finite(tensor: Tensor) -> bool:
    """False too for some with huge elements. It is the quickest test."""
    return math.isfinite(tensor.sum())


def tidied(bound: Tensor, value: Tensor) -> Tensor:
    """A bound in fp32 with no NaN. Where the value itself is NaN or inf, there is nothing to bound."""
    bound = bound.float()
    if is_finite(bound):
        return bound
    return bound.nan_to_num(math.inf, math.inf).masked_fill(~value.double().isfinite(), 0.0)


def by_channel(
    value: Tensor, operands: Sequence[Bounded], spread: Callable[[list[Tensor | None]], Tensor | None]
) -> Bounded:
    """`spread` gives the result's bound from one for each operand. What their roundings add is kept apart."""
    arithmetic = spread([operand.arithmetic for operand in operands])
    arithmetic = None if arithmetic is None else tidied(arithmetic, value)
    if all(operand.rounding is None for operand in operands):
        return Bounded(value, arithmetic)
    total = spread([operand.total for operand in operands])
    assert total is not None
    total = tidied(total, value)
    if arithmetic is None:
        return Bounded(value, None, total)
    return Bounded(value, arithmetic, (total - arithmetic).nan_to_num_(0.0, math.inf).clamp_min_(0))


def blocks(like: Tensor) -> Iterator[Index]:
    """Parts of a tensor that are small enough to work on. A small one has one part, with an empty index."""
    most, shape = _BLOCK.get(like.device.type, _BLOCK_ON_A_DEVICE), like.shape
    if like.numel() <= most:
        yield ()
        return
    axis = next(axis for axis in range(like.ndim) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        rest = [slice(None)] * (like.ndim - axis - 1)
        yield (*(slice(at, at + 1) for at in outer), slice(start, start + step), *rest)


def blockwise(rule: Callable[[Index], Sequence[Tensor | None]], like: Tensor) -> list[Tensor | None]:
    """What `rule` gives for each block, put together in the shape and strides of `like`."""
    whole: list[Tensor | None] = []
    for index in blocks(like):
        parts = rule(index)
        whole = whole or [None if p is None else torch.empty_like(like, dtype=p.dtype) for p in parts]
        for tensor, part in zip(whole, parts, strict=True):
            if tensor is not None and part is not None:
                (tensor[index] if index else tensor).copy_(part)
    return whole
