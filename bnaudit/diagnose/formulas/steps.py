"""A normalisation in float64 as a series of steps, any of which a variant can replace."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from bnaudit.diagnose.lab import Trial, as_rows
from bnaudit.floats.arrays import Array, round_to
from bnaudit.norms.ops import OPS

Hold = Callable[[Array], Array]  # what becomes of a value between one step and the next
Std = Callable[[Array, float], Array]  # of the variance and eps


def unchanged(value: Array) -> Array:
    return value


def total(rows: Array) -> Array:
    return np.asarray(rows.sum(1, keepdims=True))


def _root(var: Array, eps: float) -> Array:
    return np.asarray(np.sqrt(var + eps))


@dataclass(frozen=True, kw_only=True)
class Fold:
    """y = x*a + b, as most fast kernels compute it."""

    a: Hold = unchanged
    b: Hold = unchanged
    product: Hold = unchanged
    mean_times_a: Hold = unchanged
    b_from_held_a: bool = False

    def apply(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        a = self.a(scale)
        return self.product(x * a) + self.b(
            bias - self.mean_times_a(mean * (a if self.b_from_held_a else scale))
        )


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The defaults are the right formula. A tensor has a row for each channel, and a vector is a column."""

    inputs: Hold = unchanged  # x, dy and z
    returned_sum: Hold = unchanged  # x + z, as an output
    weight: Callable[[Array, float], Array] = lambda weight, eps: weight
    bias: Callable[[Array, Array], Array] = lambda bias, weight: bias

    other_centring: bool = False  # it subtracts the mean in an RMS norm, or does not in another
    mean_sum: Hold = total
    square_sum: Hold = total
    mean_count: float | None = None  # in place of n
    variance_count: float | None = None
    mean: Hold = unchanged
    deviations: Hold = unchanged
    var: Hold = unchanged
    variance: Callable[[Array, Array], Array] | None = None  # of x and the mean, in place of the steps above

    bessel: float | None = None  # in place of n / (n - 1)
    tracked_variance: Std = lambda var, eps: var
    update: Callable[[Array, Array, float], Array] = lambda old, new, m: (1 - m) * old + m * new

    other_mode_statistics: bool = False  # running for batch, or the reverse
    updated_statistics: bool = False  # the running ones, once this batch has moved them
    used_mean: Hold = unchanged  # once the variance is known
    used_variance: Hold = unchanged
    std: Std = _root
    invstd: Hold = unchanged
    returned_invstd: Callable[[Array, Array], Array] = lambda invstd, var: invstd
    centred: Hold = unchanged
    xh: Hold = unchanged
    weighted: Hold = unchanged
    fold: Fold | None = None  # in place of xh * weight + bias
    before_z: Hold = unchanged
    y: Hold = unchanged

    saved_x: Hold = unchanged
    saved_mean: Hold = unchanged
    saved_invstd: Hold = unchanged
    saved_variance: Hold | None = None  # with it or the next, the backward pass forms 1/std again
    backward_std: Std | None = None
    backward_statistics: str = ""  # "batch", "running" or "updated", in place of those that normalised
    saved_xh: Hold = unchanged
    xh_from_y: bool = False
    relu_masks_gradient: bool = True
    dbias_sum: Hold = total
    dweight_sum: Hold = total
    dweight_term: Callable[[Array, Array, Array, Array], Array] = lambda dy, xh, x, invstd: dy * xh
    returned_dbias: Hold = unchanged  # these two leave dx alone
    returned_dweight: Hold = unchanged
    g_sum: Hold = total  # in place of the two sums above, for dx, where a row has many parameters
    g_xh_sum: Hold = total
    weight_after_sums: bool = False
    other_mode_backward: bool = False
    backward_count: float | None = None
    through_mean: Hold = unchanged  # dbias / n
    through_variance: Hold = unchanged  # xh * dweight / n
    difference: Hold = unchanged  # dy less those two
    gain: Callable[[Array, Array], Array] = lambda weight, invstd: weight * invstd
    dx_factors: Hold | None = None  # dx = a*dy + b*x + c, with these three held
    dx: Hold = unchanged

    result: Hold = unchanged  # y or a gradient, as it is stored

    def __or__(self, other: "Steps") -> "Steps":
        """The changes of both."""
        changed = (f.name for f in fields(other) if getattr(other, f.name) != f.default)
        return replace(self, **{name: getattr(other, name) for name in changed})


class Formula:
    """The outputs of a trial's inputs by some steps. Only what an output needs is computed."""

    def __init__(self, inputs: "Inputs", steps: Steps) -> None:
        self._in, self._steps, self._case, self._x = inputs, steps, inputs.case, steps.inputs(inputs.x)
        self._is_centred = OPS[inputs.case.op].centred != steps.other_centring

    @cached_property
    def _batch(self) -> tuple[Array, Array]:
        steps, x, n = self._steps, self._x, self._case.n
        mean = steps.mean(steps.mean_sum(x) / (n if steps.mean_count is None else steps.mean_count))
        mean = mean * self._is_centred
        if steps.variance:
            return mean, steps.variance(x, mean)
        count = n if steps.variance_count is None else steps.variance_count
        return mean, steps.var(steps.square_sum(steps.deviations(x - mean) ** 2) / count)

    @cached_property
    def _updated(self) -> tuple[Array, Array]:
        steps, case, (mean, var) = self._steps, self._case, self._batch
        bessel = 1 if self._in.conventions.biased_running_var else case.n / max(case.n - 1, 1)
        tracked = steps.tracked_variance(var, case.eps) * (bessel if steps.bessel is None else steps.bessel)
        if not case.grouping.spans_batch:  # an instance norm tracks the average over its samples
            mean, tracked = (self._in.averaged(statistic) for statistic in (mean, tracked))
        return (
            steps.update(self._in.running_mean, mean, case.momentum),
            steps.update(self._in.running_var, tracked, case.momentum),
        )

    def _statistics(self, which: str) -> tuple[Array, Array]:
        if which == "running":
            return self._steps.mean(self._in.running_mean), self._steps.var(self._in.running_var)
        return self._batch if which == "batch" else self._updated

    @cached_property
    def _used(self) -> tuple[Array, Array, Array]:
        """The mean, the variance and 1/std that normalise x."""
        steps = self._steps
        which = "running" if self._case.training == steps.other_mode_statistics else "batch"
        mean, var = self._statistics("updated" if steps.updated_statistics else which)
        var = steps.used_variance(var)
        return steps.used_mean(mean), var, steps.invstd(1 / steps.std(var, self._case.eps))

    @cached_property
    def _affine(self) -> tuple[Array, Array]:
        weight = self._steps.weight(self._in.weight, self._case.eps)
        return weight, self._steps.bias(self._in.bias, weight)

    @cached_property
    def _before_relu(self) -> Array:
        steps, (mean, _, invstd), (weight, bias) = self._steps, self._used, self._affine
        if steps.fold:
            y = steps.fold.apply(self._x, mean, weight * invstd, bias)
        else:
            xh = steps.xh(steps.centred(self._x - mean) * invstd)
            xh = round_to(xh, self._case.format) if self._in.conventions.rounds_before_weight else xh
            y = steps.weighted(xh * weight) + bias
        return steps.before_z(y) + steps.inputs(self._in.z) if self._case.relu else y

    def _gradient(self, output: str) -> Array:
        steps, case, (weight, bias) = self._steps, self._case, self._affine
        dy = steps.inputs(self._in.dy)
        dy = dy * (self._in.y > 0) if case.relu and steps.relu_masks_gradient else dy
        if output == "dz" and case.relu:
            return dy
        if output == "dbias":
            return steps.returned_dbias(steps.dbias_sum(self._in.by_parameter(dy)))
        mean, var, invstd = self._used
        if steps.backward_statistics:
            mean, var = self._statistics(steps.backward_statistics)
        if steps.backward_statistics or steps.saved_variance or steps.backward_std:
            invstd = 1 / (steps.backward_std or steps.std)((steps.saved_variance or unchanged)(var), case.eps)
        x, invstd = steps.saved_x(self._x), steps.saved_invstd(invstd)
        xh = (self._in.y - bias) / weight if steps.xh_from_y else (x - steps.saved_mean(mean)) * invstd
        xh = steps.saved_xh(xh)
        terms = steps.dweight_term(dy, xh, x, invstd)
        if output == "dweight":
            return steps.returned_dweight(steps.dweight_sum(self._in.by_parameter(terms)))
        if case.grouping.spans_batch:
            return self._dx(dy, weight, (steps.dbias_sum(dy), steps.dweight_sum(terms)), x, xh, mean, invstd)
        gain = steps.gain(weight, invstd) / invstd
        inner, outer = (1.0, gain) if steps.weight_after_sums else (gain, 1.0)
        sums = steps.g_sum(dy * inner) * self._is_centred, steps.g_xh_sum(terms * inner)
        return np.asarray(outer * self._dx(dy * inner, None, sums, x, xh, mean, invstd) + self._in.dsum)

    def _dx(
        self,
        dy: Array,
        weight: Array | None,
        sums: tuple[Array, Array],
        x: Array,
        xh: Array,
        mean: Array,
        invstd: Array,
    ) -> Array:
        """With no `weight`, that is in dy already."""
        steps, case, (dbias, dweight) = self._steps, self._case, sums
        if case.training != steps.other_mode_backward:
            n = case.n if steps.backward_count is None else steps.backward_count
            if held := steps.dx_factors:
                a = invstd if weight is None else weight * invstd
                b = -a * invstd * dweight / n
                return np.asarray(held(a) * dy + held(b) * x + held(-b * mean - a * dbias / n))
            dy = steps.difference(
                dy - steps.through_mean(dbias / n) - steps.through_variance(xh * dweight / n)
            )
        return steps.dx((invstd if weight is None else steps.gain(weight, invstd)) * dy)

    def of(self, output: str) -> Array:
        steps = self._steps
        match output:
            case "running_mean" | "running_var":
                return self._updated[output == "running_var"][: self._case.channels]
            case "x_plus_z":
                return steps.returned_sum(self._x)
            case "save_mean":
                return self._used[0]
            case "save_invstd":
                _, var, invstd = self._used
                return var if self._in.conventions.saves_variance else steps.returned_invstd(invstd, var)
            case "y":
                y = self._before_relu
                return steps.result(steps.y(np.maximum(y, 0) if self._case.relu else y))
        return steps.result(self._gradient(output))


class Inputs:
    """A trial's inputs in float64, with the neutral value for any that it lacks, and the y that it got."""

    def __init__(self, trial: Trial) -> None:
        self.case, self.conventions, self.y = trial.case, trial.conventions, trial.got("y")

        case, (samples, groups, _, image) = self.case, self.case.grouping.view

        def rows(name: str, neutral: float = 0.0) -> Array:
            tensor = getattr(case, name)
            if tensor is None:
                return np.full((case.rows, 1), neutral)
            if tensor.ndim > 1 or case.grouping.spans_batch:
                return as_rows(tensor, case)
            spread = as_rows(tensor, case).reshape(groups, -1)
            return np.tile(spread.repeat(image if spread.shape[1] > 1 else 1, 1), (samples, 1))

        self.x, self.dy, self.z = rows("x"), rows("dy"), rows("z")
        self.dsum = rows("dsum") * ("x_plus_z" in trial.arrays)
        self.weight, self.bias = rows("weight", 1.0), rows("bias")
        self.running_mean, self.running_var = rows("running_mean"), rows("running_var", 1.0)
        if self.conventions.one_plus_weight and case.weight is not None:
            self.weight = 1 + self.weight
        if not case.relu:  # so any z is added first
            self.x, self.z = self.x + self.z, 0 * self.z
            self.x = round_to(self.x, case.format) if self.conventions.rounds_sum else self.x

    def by_parameter(self, rows: Array) -> Array:
        grouping = self.case.grouping
        return rows if grouping.spans_batch else np.asarray(grouping.by_parameter(grouping.from_rows(rows)))

    def averaged(self, column: Array) -> Array:
        samples = self.case.grouping.view[0]
        return np.tile(column.reshape(samples, -1).mean(0), samples)[:, None]

    def predict(self, steps: Steps, output: str) -> Array:
        return Formula(self, steps).of(output)
