"""Batch norm in float64 as a series of steps, any of which a variant can replace."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from bnaudit.arrays import Array
from bnaudit.case import Case, Conventions
from bnaudit.diagnose.lab import as_rows

Hold = Callable[[Array], Array]  # what becomes of a value between one step and the next


def unchanged(value: Array) -> Array:
    return value


@dataclass(frozen=True, kw_only=True)
class Fold:
    """y = x*a + b, as most fast kernels compute it."""

    a: Hold = unchanged
    b: Hold = unchanged
    product: Hold = unchanged
    b_from_held_a: bool = False

    def apply(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        a = self.a(scale)
        return self.product(x * a) + self.b(bias - mean * (a if self.b_from_held_a else scale))


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The defaults are the right formula. A tensor has a row for each channel, and a vector is a column."""

    inputs: Hold = unchanged  # x, dy and z
    parameters: Hold = unchanged

    sums: Hold = unchanged
    mean: Hold = unchanged
    deviations: Hold = unchanged
    squares: Hold = unchanged
    var: Hold = unchanged
    other_running_variance: bool = False  # biased for unbiased, or the reverse
    other_mode_statistics: bool = False  # running for batch, or the reverse

    saved_mean: Hold = unchanged  # once the variance is known
    normalises_unbiased: bool = False
    std: Callable[[Array, float], Array] = lambda var, eps: np.sqrt(var + eps)
    invstd: Hold = unchanged
    xh: Hold = unchanged
    weighted: Hold = unchanged
    fold: Fold | None = None  # in place of xh * weight + bias
    before_z: Hold = unchanged

    relu_masks_gradient: bool = True
    gradient_sums: Hold = unchanged
    other_mode_backward: bool = False
    through_statistics: Callable[[Array, Array, Array, int], Array] = lambda dbias, dweight, xh, n: (
        (dbias + xh * dweight) / n
    )
    gain: Callable[[Array, Array], Array] = lambda weight, invstd: weight * invstd

    result: Hold = unchanged  # y or a gradient, as it is stored

    def __or__(self, other: "Steps") -> "Steps":
        """The changes of both."""
        changed = (f.name for f in fields(other) if getattr(other, f.name) != f.default)
        return replace(self, **{name: getattr(other, name) for name in changed})


@dataclass(frozen=True)
class Rows:
    """Some channels of a case in float64, with the neutral value for any tensor that it lacks."""

    x: Array
    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    dy: Array
    z: Array

    @classmethod
    def of(cls, case: Case, channels: list[int]) -> "Rows":
        def picked(tensor: Array | None, neutral: float = 0.0) -> Array:
            if tensor is None:
                return np.full((len(channels), 1), neutral)
            return as_rows(tensor[:, channels] if tensor.ndim > 1 else tensor[channels])

        return cls(
            x=picked(case.x),
            weight=picked(case.weight, 1.0),
            bias=picked(case.bias),
            running_mean=picked(case.running_mean),
            running_var=picked(case.running_var, 1.0),
            dy=picked(case.dy),
            z=picked(case.z),
        )


def _total(rows: Array) -> Array:
    return np.asarray(rows.sum(1, keepdims=True))


def predict(case: Case, conventions: Conventions, steps: Steps, output: str, rows: Rows) -> Array:
    """Compute one output by these steps, for some of the case's channels."""
    x, n, momentum = steps.inputs(rows.x), case.n, case.momentum
    bessel = n / max(n - 1, 1)

    mean = steps.mean(steps.sums(_total(x)) / n)
    var = steps.var(steps.sums(_total(steps.squares(steps.deviations(x - mean) ** 2))) / n)
    if output == "running_mean":
        return (1 - momentum) * rows.running_mean + momentum * mean
    if output == "running_var":
        is_biased = conventions.biased_running_var != steps.other_running_variance
        return (1 - momentum) * rows.running_var + momentum * (var if is_biased else var * bessel)

    if case.training == steps.other_mode_statistics:
        mean, var = steps.mean(rows.running_mean), steps.var(rows.running_var)
    mean = steps.saved_mean(mean)
    if output == "save_mean":
        return mean
    invstd = steps.invstd(1 / steps.std(var * bessel if steps.normalises_unbiased else var, case.eps))
    if output == "save_invstd":
        return var if conventions.saves_variance else invstd

    weight, bias = steps.parameters(rows.weight), steps.parameters(rows.bias)
    xh = steps.xh(steps.deviations(x - mean) * invstd)
    y = steps.fold.apply(x, mean, weight * invstd, bias) if steps.fold else steps.weighted(xh * weight) + bias
    y = steps.before_z(y) + steps.inputs(rows.z)
    if output == "y":
        return steps.result(np.maximum(y, 0) if case.relu else y)

    dy = steps.inputs(rows.dy) * (y > 0 if case.relu and steps.relu_masks_gradient else 1)
    dbias, dweight = steps.gradient_sums(_total(dy)), steps.gradient_sums(_total(dy * xh))
    moves_statistics = case.training != steps.other_mode_backward
    taken_back = steps.through_statistics(dbias, dweight, xh, n) if moves_statistics else 0 * xh
    dx = steps.gain(weight, invstd) * (dy - taken_back)
    return steps.result({"dz": dy, "dbias": dbias, "dweight": dweight, "dx": dx}[output])
