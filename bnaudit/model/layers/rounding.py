"""What a format does to one captured call, with everything upstream of it left in fp32."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnaudit.casting.isolation import private_copy
from bnaudit.casting.keeping import torch_dtype
from bnaudit.floats.arrays import Array, round_to, ulp
from bnaudit.floats.formats import Format
from bnaudit.model.layers.kernel_totals import worse_kernels
from bnaudit.model.records import Layer
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.tracing.boundary import by_formula
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.tracing.norm_layers import held_vectors

_LARGEST_IS_WORST = (
    "n", "offset", "largest", "largest_std", "largest_running_var", "overflowing_inputs", "overflowing",
    "underflowing", "underflow_shift", "stalling", "stall_shift", "cast_error", "kept_error",
)  # fmt: skip
_SMALLEST_IS_WORST = ("smallest_std", "smallest_running_var")


def relative(difference: float, size: float) -> float:
    """One norm over another: inf for NaN, and 0 where both vanish."""
    if not difference:
        return 0.0
    return difference / size if size and math.isfinite(difference) else math.inf


def _normalise(call: CapturedCall, x: Tensor, dtype: torch.dtype) -> Tensor:
    """y in the format of x, from the layer's own arithmetic with its tensors in `dtype`."""
    if call.boundary is None:
        return by_formula(call, x, dtype)
    unhooked = copy.copy(call.boundary)
    unhooked._forward_hooks, unhooked._forward_pre_hooks = {}, {}
    layer = private_copy(unhooked, dtype)
    with torch.no_grad():
        for name, tensor in held_vectors(layer).items():
            if name in RUNNING_STATISTICS:  # which the call may have changed since
                tensor.copy_(call.vectors[name].view_as(tensor))
        try:
            y: Tensor = layer.forward(x.movedim(-1, 1) if call.is_over_channels else x)
        except RuntimeError:  # it cannot mix these formats, which the run from end to end reports
            return by_formula(call, x, dtype)
    return call.like_x(y).to(x.dtype)


class ExactLayer:
    """A call's float64 output and statistics, to hold each format against."""

    def __init__(self, call: CapturedCall) -> None:
        self._call = call
        wide = call.x.double()
        self._y = by_formula(call, wide, torch.float64)
        self._size = float(torch.linalg.vector_norm(self._y))
        if call.grouping.spans_batch:
            mean, var = torch.batch_norm_update_stats(wide, None, None, 0.0)
        else:
            var, mean = torch.var_mean(call.grouping.as_rows(wide), 1, correction=0)
        self._mean, self._var = mean.numpy(), var.numpy()
        self._vectors = {name: vector.double().numpy() for name, vector in call.vectors.items()}
        self._largest = float(torch.linalg.vector_norm(call.x, math.inf))

    def in_format(self, fmt: Format) -> Layer:
        call, dtype = self._call, torch_dtype(fmt)
        low = call.x.to(dtype)
        running_var = self._vectors.get("running_var")
        overflowing, underflowing, underflow_shift = self._range(fmt)
        stall_shifts = self._stall_shifts(fmt)
        return Layer(
            **{name: getattr(call, name) for name in ("name", "kind", "keep", "training", "eps", "momentum")},
            dtype=fmt.name,
            shape=tuple(call.x.shape),
            strides=call.x.stride(),
            dy_strides=None if call.dy is None else call.dy.stride(),
            layout=call.layout,
            kernel=call.kernel,
            op=call.op,
            n=call.n,
            offset=float(_over(abs(self._mean), np.sqrt(self._var + call.eps)).max()),
            largest=self._largest,
            smallest_std=math.sqrt(self._var.min()),
            largest_std=math.sqrt(self._var.max()),
            smallest_running_var=None if running_var is None else float(running_var.min()),
            largest_running_var=None if running_var is None else float(running_var.max()),
            overflowing_inputs=int(low.isinf().sum()) if self._largest > fmt.largest else 0,
            overflowing=overflowing,
            underflowing=underflowing,
            underflow_shift=underflow_shift,
            stalling=int((stall_shifts > STALL_LIMIT).sum()),
            stall_shift=float(stall_shifts.max()),
            cast_error=self._error(_normalise(call, low, dtype)),
            kept_error=self._error(_normalise(call, low, torch.float32)),
        )

    @property
    def _tracked(self) -> list[Array]:
        """What the running statistics follow: for an instance norm, the average over its samples."""
        return [each.reshape(-1, self._call.x.shape[1]).mean(0) for each in (self._mean, self._var)]

    def _error(self, y: Tensor) -> float:
        return relative(float(torch.linalg.vector_norm(y.double().sub_(self._y))), self._size)

    def _range(self, fmt: Format) -> tuple[int, int, float]:
        """The channels that overflow, those that underflow, and the harm of the latter."""
        stored, eps = list(self._vectors.values()), self._call.eps
        variances = [self._vectors["running_var"]] if "running_var" in self._vectors else []
        if variances and self._call.training:  # the running statistics are heading for the batch's
            stored += self._tracked
            variances.append(self._tracked[1])
        overflowing = int(np.isinf(round_to(stored, fmt)).any(axis=0).sum()) if stored else 0
        if not variances:
            return overflowing, 0, 0.0
        exact = np.array(variances)
        tiny = (exact > 0) & (exact < fmt.smallest_normal)
        shifts = abs(np.sqrt(_over(exact[tiny] + eps, round_to(exact[tiny], fmt) + eps)) - 1)
        return overflowing, int(tiny.any(axis=0).sum()), float(shifts.max(initial=0))

    def _stall_shifts(self, fmt: Format) -> Array:
        """How far from the batch's statistics the running ones can come to rest, in standard deviations.

        An update of momentum * gap is lost when it is under half a ULP. A variance that is off by a share
        s moves a value one standard deviation from the mean by s / 2.
        """
        if "running_var" not in self._vectors or (momentum := self._call.momentum) <= 0:
            return np.zeros(1)
        spread = self._tracked[1] + self._call.eps
        mean_gap, var_gap = (ulp(target, fmt) / (2 * momentum) for target in self._tracked)
        return np.asarray(np.maximum(_over(mean_gap, np.sqrt(spread)), _over(var_gap, 2 * spread)))


def _over(numerator: Array, denominator: Array) -> Array:
    """Divide, with 0 / 0 as 0, which a constant channel gives when eps is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(numerator == 0, 0.0, numerator / denominator)


def worse_of(earlier: Layer, later: Layer) -> Layer:
    """One layer's figures over two batches."""
    worst: dict[str, Any] = {
        name: pick((v for v in (getattr(earlier, name), getattr(later, name)) if v is not None), default=None)
        for names, pick in ((_LARGEST_IS_WORST, max), (_SMALLEST_IS_WORST, min))
        for name in names
    }
    # With momentum=None the factor falls at each step, and the stall figures belong to the smallest.
    momentum = min(earlier.momentum, later.momentum)
    return replace(earlier, **worst, momentum=momentum, kernels=worse_kernels(earlier.kernels, later.kernels))
