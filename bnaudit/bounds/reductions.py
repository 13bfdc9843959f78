"""The bound of an operator that adds up many elements, picks the largest, or moves them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bnaudit.bounds.bounded import OF_MANY_STEPS, TINY, Bounded, Index, blockwise, by_channel, plus, tidied
from bnaudit.bounds.pointwise import Bounds, Evaluate, farthest

# Times the root of the sum of the squared bounds. A rounding error's standard deviation is at most 1/√3 of
# its bound, so independent ones add up to more than this about once in a billion sums.
_ROOTS = 3.5
_MARGIN = 2  # on how far the eager run's errors point the same way


def _in_range(bound: Tensor, value: Tensor) -> Tensor:
    """There is no bound on a sum that overflows fp32."""
    return tidied(bound + value.float() * 0, value)


def _or_zeros(bound: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.float32).expand_as(like) if bound is None else bound


def _of_roundings(largest: Tensor, squares: Tensor, signed: Tensor, absolute: Tensor) -> Tensor:
    """What the roundings of a sum's terms add up to.

    `largest` is the sum of their bounds. They come near that only if they point the same way, as those of
    equal values do, and the eager run shows how far that is so: `signed` and `absolute` add up its errors.
    """
    alike = signed.abs() / absolute
    usual = alike.square().nanmean().sqrt()
    share = torch.fmax(alike, usual).nan_to_num(1.0).mul(_MARGIN).clamp(0, 1)
    return torch.fmax(share * largest, _ROOTS * squares.sqrt()).fmin(largest)


def _eager_error(operand: Bounded) -> Tensor:
    assert operand.eager is not None
    return (operand.eager.double() - operand.value.double()).float()


def _term_bound(operand: Bounded, index: Index) -> tuple[Tensor | None]:
    block = operand.within(index)
    return (plus(block.size.mul_(OF_MANY_STEPS), block.arithmetic),)


def of_sum(add_up: Evaluate, operands: Sequence[Bounded]) -> Bounded:
    """Each element of the result is a sum of elements of the operands. Their count is no factor."""
    value = add_up([operand.value.double() for operand in operands])
    terms = [blockwise(partial(_term_bound, each), each.value)[0] for each in operands]
    arithmetic = _in_range(add_up([_or_zeros(term, value) for term in terms]), value)
    del terms
    if all(operand.rounding is None for operand in operands):
        return Bounded(value, arithmetic)
    bounds = [_or_zeros(operand.rounding, operand.value) for operand in operands]
    largest, squares = add_up(bounds), add_up([bound.double().square_() for bound in bounds])
    errors = [_eager_error(operand) for operand in operands]
    signed, absolute = add_up(errors), add_up([error.abs() for error in errors])
    return Bounded(value, arithmetic, tidied(_of_roundings(largest, squares, signed, absolute), value))


def of_products(multiply: Evaluate, operands: Sequence[Bounded]) -> Bounded:
    """Each element of the result is a sum of products of an element of each of the two operands."""
    a, b = operands
    value, size_a, size_b = multiply([a.value.double(), b.value.double()]), a.size, b.size

    def through(of_a: Tensor | None, of_b: Tensor | None, form: Callable[[Tensor], Tensor]) -> Tensor | None:
        """To first order, from errors of the operands."""
        pairs = ((of_a, size_b), (size_a, of_b))
        return plus(*(multiply([form(p), form(q)]) for p, q in pairs if p is not None and q is not None))

    own = plus(size_a * OF_MANY_STEPS, a.arithmetic)
    of_both = None if a.total is None or b.total is None else multiply([a.total, b.total])
    arithmetic = plus(through(own, b.arithmetic, torch.abs), value.new_tensor(TINY))
    assert arithmetic is not None
    largest = through(a.rounding, b.rounding, torch.abs)
    if largest is None:
        return Bounded(value, _in_range(arithmetic if of_both is None else arithmetic + of_both, value))
    squares = through(a.rounding, b.rounding, lambda bound: bound.double().square())
    absolute = through(_eager_error(a), _eager_error(b), torch.abs)
    assert squares is not None and absolute is not None and a.eager is not None and b.eager is not None
    signed = multiply([a.eager.double(), b.eager.double()]) - value
    rounding = _of_roundings(largest, squares, signed, absolute)
    return Bounded(
        value,
        _in_range(arithmetic, value),
        tidied(rounding if of_both is None else rounding + of_both, value),
    )


def of_extreme(pick: Evaluate, operands: Sequence[Bounded]) -> Bounded:
    """For an operator that never falls as an element rises, such as a maximum."""
    (operand,) = operands
    operand = operand.widened()
    value = pick([operand.value])

    def spread(bounds: Bounds) -> Tensor | None:
        if bounds[0] is None:
            return None
        return farthest(value, *(pick([operand.moved(sign, bounds[0])]) for sign in (1, -1)))

    return by_channel(value, [operand], spread)


def of_choice(choose: Callable[..., Tensor], operand: Bounded, axis: int | None, keepdim: bool) -> Bounded:
    """For argmax or argmin. There is no bound on the index where another element may be the extreme one."""
    operand = operand.widened()
    index = choose(operand.value, axis, keepdim)
    if (total := operand.total) is None:
        return Bounded(index)
    signed = operand.value if choose is torch.argmax else -operand.value
    rivals = (signed + total >= (signed - total).amax(axis or () if axis != 0 else 0, keepdim=True)) & (
        total > 0
    )
    return Bounded(index, torch.where(rivals.sum(axis, keepdim=keepdim) > 1, math.inf, 0.0))


def of_move(move: Evaluate, move_bounds: Evaluate, operands: Sequence[Bounded]) -> Bounded:
    """`move_bounds` is the same, but fills with zeros."""
    value = move([operand.widened().value for operand in operands])

    def moved(bounds: Bounds) -> Tensor | None:
        if all(bound is None for bound in bounds):
            return None
        return move_bounds([_or_zeros(b, each.value) for b, each in zip(bounds, operands, strict=True)])

    return Bounded(
        value, moved([each.arithmetic for each in operands]), moved([each.rounding for each in operands])
    )
