"""The bound of an operator that works on each element alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bnaudit.bounds.bounded import (
    OF_MANY_STEPS,
    OF_ONE_STEP,
    TINY,
    Bounded,
    by_channel,
    is_discrete,
    is_finite,
    is_half,
    plus,
    tidied,
)

Bounds = list[Tensor | None]  # one for each operand
Evaluate = Callable[[Sequence[Tensor]], Tensor]  # the operator, on one value for each operand

# These pick one of their operands, so a rounding before them is the same as one after.
SELECTIONS = {
    "abs", "clamp", "clamp_max", "clamp_min", "clip", "clone", "fmax", "fmin", "hardtanh", "masked_fill",
    "maximum", "minimum", "neg", "relu", "relu6", "where",
}  # fmt: skip
TO_INTEGERS = {"ceil", "floor", "round", "trunc"}
_WITHOUT_ERROR = SELECTIONS | TO_INTEGERS | {"copysign", "sgn", "sign"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# 1 + erf(x) cancels inside GELU, and so does 1 + tanh(x / 2), which is a fast sigmoid. So their error is
# a share not of their result, but of so many times their first operand.
_CANCELLING = {"gelu": 1, "gelu_backward": 2, "silu": 1 / 4, "silu_backward": 1}
_WRAPS = 64
_POLE_IN = {"reciprocal": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0}  # the operand that must not be 0


def _plus_products(start: Tensor | None, *pairs: tuple[Tensor | None, Tensor | None]) -> Tensor | None:
    """0 times any bound is 0, even where that is inf."""
    result = start
    for a, b in pairs:
        if a is not None and b is not None:
            result = a * b if result is None else torch.addcmul(result, a, b)
    if result is None or is_finite(result):
        return result
    return plus(
        start, *((a * b).nan_to_num_(0.0, math.inf) for a, b in pairs if a is not None and b is not None)
    )


def _own_error(value: Tensor) -> Tensor:
    """Of a product or a quotient. An exact 0, such as a mask leaves, stays exact."""
    return value.float().abs_().mul_(OF_ONE_STEP).add_(value.bool(), alpha=TINY)


def _finished(value: Tensor, *bounds: Tensor | None) -> Bounded:
    arithmetic, rounding = (None if bound is None else tidied(bound, value) for bound in bounds)
    return Bounded(value, arithmetic, rounding)


def _of_sum(value: Tensor, a: Bounded, b: Bounded, alpha: float) -> Bounded:
    b = b if alpha == 1 else b.each(lambda part: part * alpha)
    own = torch.add(a.size, b.size).mul_(OF_ONE_STEP)
    return _finished(value, plus(own, a.arithmetic, b.arithmetic), plus(a.rounding, b.rounding))


def _of_product(value: Tensor, a: Bounded, b: Bounded) -> Bounded:
    own = _own_error(value)
    size_a = None if b.is_exact else a.size
    size_b = None if a.is_exact else plus(b.size, b.total)
    return _finished(
        value,
        _plus_products(own, (size_b, a.arithmetic), (size_a, b.arithmetic)),
        _plus_products(None, (size_b, a.rounding), (size_a, b.rounding)),
    )


def _of_quotient(value: Tensor, a: Bounded, b: Bounded) -> Bounded:
    size = value.float().abs_()
    gain = (b.size if b.total is None else (b.size - b.total).clamp_min_(0)).reciprocal_()
    arithmetic = _plus_products(a.arithmetic, (size, b.arithmetic))
    rounding = _plus_products(a.rounding, (size, b.rounding))
    own = _own_error(value)
    return _finished(value, _plus_products(own, (gain, arithmetic)), _plus_products(None, (gain, rounding)))


def _of_comparison(value: Tensor, a: Bounded, b: Bounded, is_equality: bool) -> Bounded:
    """The bound is 1 where it may come out the other way. A maximum is sure to equal its own element."""
    gap = (a.value.double() - b.value.double()).abs_()

    def spread(bounds: Bounds) -> Tensor | None:
        both = plus(*bounds)
        return None if both is None else (gap <= both) & (gap > 0 if is_equality else both > 0)

    return by_channel(value, (a, b), spread)


def farthest(value: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """From the value. An end that leaves the operator's domain, as for the root of 0, is not reached."""
    value = value.double()
    return torch.fmax((up.double() - value).abs_(), (down.double() - value).abs_()).float()


def _by_moving(
    evaluate: Evaluate,
    value: Tensor,
    operands: Sequence[Bounded],
    own: Tensor | None = None,
    pole: int | None = None,
) -> Bounded:
    """How far the result moves as each operand moves to either end of its bound. That handles kinks."""
    values = [operand.value for operand in operands]
    # A fast exp or sine first scales its argument, and so rounds that.
    scaled = [
        o.size.mul_(OF_ONE_STEP) if own is not None and o.value.is_floating_point() else None
        for o in operands
    ]

    def spread(bounds: Bounds) -> Tensor | None:
        result = own
        for at, operand in enumerate(operands):
            if (bound := plus(bounds[at], scaled[at])) is None:
                continue
            ends = (evaluate([*values[:at], operand.moved(s, bound), *values[at + 1 :]]) for s in (1, -1))
            moved = farthest(value, *ends)
            result = plus(result, moved.masked_fill(bound >= operand.size, math.inf) if at == pole else moved)
        return result

    return by_channel(value, operands, spread)


def _as_operand(argument: Any, like: Tensor) -> Bounded:
    return (
        argument if isinstance(argument, Bounded) else Bounded(like.new_tensor(argument, dtype=torch.float64))
    )


def bounded_result(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Bounded:
    """Each tensor among the arguments is a Bounded, in float64 if it is a float."""
    name, every = operator.overloadpacket.__name__, [*arguments, *keywords.values()]
    places = [at for at, each in enumerate(every) if isinstance(each, Bounded)]
    operands: list[Bounded] = [every[at] for at in places]

    def evaluate(values: Sequence[Tensor]) -> Tensor:
        given = [*every]
        for at, value in zip(places, values, strict=True):
            given[at] = value
        result: Tensor = operator(
            *given[: len(arguments)], **dict(zip(keywords, given[len(arguments) :], strict=True))
        )
        return result

    value = evaluate([operand.value for operand in operands])
    is_float = value.is_floating_point()
    value = value.double() if is_float else value
    exponent = arguments[1] if name == "pow" and not isinstance(arguments[1], Bounded) else None
    if exponent == 1:
        return operands[0]._replace(value=value)
    if exponent == 2 or name == "square":
        return _of_product(value, operands[0], operands[0])
    if name in _COMPARISONS or (is_float and name in ("add", "sub", "rsub", "mul", "div")):
        a, b = (_as_operand(argument, value) for argument in arguments[:2])
        if name in _COMPARISONS:
            return _of_comparison(value, a, b, name in ("eq", "ne"))
        if name == "mul":
            return _of_product(value, a, b)
        if name != "div":
            alpha = abs(every[2]) if every[2:] else 1
            return _of_sum(value, b, a, alpha) if name == "rsub" else _of_sum(value, a, b, alpha)
        if keywords.get("rounding_mode") is None:
            return _of_quotient(value, a, b)
    pole = 0 if exponent is not None and exponent < 0 else _POLE_IN.get(name)
    if not is_float or name in _WITHOUT_ERROR:
        return _by_moving(evaluate, value, operands)
    size = value.float().abs_()
    size = size.add_(operands[0].size, alpha=_CANCELLING[name]) if name in _CANCELLING else size
    size = size.add_(_CANCELLING["silu"]) if name == "sigmoid" else size
    own = size.mul_(OF_MANY_STEPS).add_(TINY)
    return _by_moving(evaluate, value, operands, own, pole)


def _is_marked(source: Bounded) -> bool:
    return (
        source.arithmetic is not None and source.arithmetic.numel() > 0 and bool(source.arithmetic.amin() > 0)
    )


def bounded_cast(source: Bounded, dtype: torch.dtype, is_whole: bool = False) -> Bounded:
    """`is_whole` says that the source holds integers, so that no bound under 1 can change it."""
    if is_discrete(dtype):
        if is_whole and (total := source.total) is not None:
            source = Bounded(source.value, total.floor())

        def cast(values: Sequence[Tensor]) -> Tensor:
            return values[0].to(dtype).double() if dtype.is_floating_point else values[0].to(dtype)

        result = _by_moving(cast, cast([source.value]), [source])
        if dtype.is_floating_point or dtype == torch.bool or not source.value.is_floating_point():
            return result
        # What a NaN becomes is not defined, and past a large bound the ends may wrap around to any value.
        total = plus(source.total, source.size * 0)
        assert total is not None
        return result._replace(arithmetic=plus(result.arithmetic, torch.where(total < _WRAPS, 0.0, math.inf)))
    value = source.value.double()
    if is_half(dtype) and not _is_marked(source):  # any bound marks an element as one that is rounded
        own = _own_error(value).masked_fill_((value.to(dtype) == value) | value.isnan(), 0.0)
        source = source._replace(arithmetic=plus(own, source.arithmetic))
    return source._replace(value=value)
