"""Operators as simpler ones, where PyTorch's own decomposition is missing or would hide a step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
Axes = list[int] | None

# Their saved statistics stay in fp32. PyTorch's CPU kernels round those, which no reference asks for.
NORMS = {
    "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
    "native_group_norm", "native_layer_norm", "_fused_rms_norm",
}  # fmt: skip


def _count(x: Tensor, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim and x.ndim else x.numel()


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim) / _count(x, dim)


def _var_mean(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = _mean(x, dim, True)
    count = max(_count(x, dim) - (1 if correction is None else correction), 0)
    var = (x - mean).square().sum(dim, keepdim) / count
    return var, mean.reshape(var.shape)


def _std_mean(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    var, mean = _var_mean(*arguments, **keywords)
    return var.sqrt(), mean


def _vector_norm(
    x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), tuple(dim or ()), keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order) if order else (x != 0).sum(dim, keepdim)


def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.where(x == 0, 0, x.abs().log2().floor() + 1)
    return x * torch.exp2(-exponent), exponent


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _norm_backward(
    dy: Tensor, x_hat: Tensor, rstd: Tensor, weight: Tensor | None, axes: list[int], sizes: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """`sizes` are the parameters'. Each step takes the place of the last, so that few are held at once."""
    dweight, dbias = (dy * x_hat).sum_to_size(sizes), dy.sum_to_size(sizes)
    dx = dy if weight is None else dy * weight.reshape(sizes)
    x_hat = x_hat * _mean(dx * x_hat, axes, True)
    dx = dx - _mean(dx, axes, True)
    dx = dx - x_hat
    del x_hat
    return dx * rstd, dweight, dbias.clone()


def _layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *others: Any,
) -> list[Tensor | None]:
    """PyTorch's own takes twice the memory."""
    every = _norm_backward(dy, (x - mean) * rstd, rstd, weight, list(range(-len(shape), 0)), shape)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(every, others[-1], strict=True)]


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own scales x and its mean apart, so that the bound of 1/std counts for each."""
    samples, channels, image, groups, eps = others
    grouped = x.reshape(samples, groups, channels // groups, image)
    var, mean = _var_mean(grouped, [2, 3], correction=0, keepdim=True)
    rstd = torch.rsqrt(var + eps)
    y = (grouped - mean) * rstd
    y = y if weight is None else y * weight.reshape(groups, -1, 1)
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return y.reshape(x.shape), mean.flatten(1), rstd.flatten(1)


def _group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *others: Any
) -> list[Tensor | None]:
    """PyTorch's own sums dy * x without centring x, which cancels."""
    samples, channels, image, groups, wanted = others
    view = samples, groups, channels // groups, image
    mean, rstd = (statistic.reshape(samples, groups, 1, 1) for statistic in (mean, rstd))
    dx, *sums = _norm_backward(
        dy.reshape(view), (x.reshape(view) - mean) * rstd, rstd, weight, [2, 3], (*view[1:3], 1)
    )
    every = dx.reshape(x.shape), *(each.flatten() for each in sums)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(every, wanted, strict=True)]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    y: Tensor = aten.convolution(x, weight, None, *options)
    return y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _convolution_backward(dy: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *others, wanted = arguments
    dx, dweight = (
        aten.convolution_backward(dy, *others, [at == 0, at == 1, False])[at] if wanted[at] else None
        for at in (0, 1)
    )
    return dx, dweight, dy.sum([0, *range(2, dy.ndim)]) if wanted[2] else None


def _threshold_backward(dy: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x <= threshold, 0, dy)


def _nan_to_num(x: Tensor, *numbers: float | None) -> Tensor:
    """It saturates what would overflow x's dtype, and float64 holds."""
    if not x.is_floating_point():
        return x.clone()
    top = torch.finfo(x.dtype).max
    masks = x.isnan(), x == math.inf, x == -math.inf
    for mask, number in zip(masks, (*numbers, None, None, None), strict=False):
        x = x.masked_fill(mask, number or 0.0) if number is not None or mask is masks[0] else x
    return x.clamp(-top, top)


# These only pass values on, so they are decomposed in their own dtype.
IN_OWN_DTYPE: dict[Any, Callable[..., Tensor]] = {
    aten.threshold_backward.default: _threshold_backward,
    aten.nan_to_num.default: _nan_to_num,
}


def _parts(number: Any) -> tuple[Any, Any]:
    if not isinstance(number, Tensor) or not number.is_complex():
        return (number, 0) if isinstance(number, Tensor) else (number.real, number.imag)
    real, imaginary = torch.view_as_real(number.conj() if number.is_conj() else number).unbind(-1)
    return real, -imaginary if number.is_conj() else imaginary


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack((real, imaginary), -1))


def _complex_product(first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = _parts(first), _parts(second)
    return _complex(a * c - b * d, a * d + b * c)


# What RoPE needs, where it is written with complex numbers.
IN_REAL_NUMBERS: dict[str, Callable[..., Tensor]] = {
    "mul": _complex_product,
    "clone": lambda number: _complex(*_parts(number)),
    "index": lambda number, indices: _complex(*(aten.index(part, indices) for part in _parts(number))),
    "polar": lambda size, angle: _complex(size * angle.cos(), size * angle.sin()),
}
_OWN: dict[Any, Callable[..., Any]] = {
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _var_mean,
    aten.var.correction: lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0],
    aten.std_mean.correction: _std_mean,
    aten.std.correction: lambda *arguments, **keywords: _std_mean(*arguments, **keywords)[0],
    aten.linalg_vector_norm.default: _vector_norm,
    aten.max.dim: _max,
    aten.min.dim: _min,
    aten.frexp.Tensor: _frexp,
    aten._softmax.default: _softmax,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    return _OWN.get(operator) or decomposition_table.get(operator)
