"""The measure in whole-tensor NumPy: slow, and short enough to check against docs/how-it-works.md.

The tests hold the compiled scorer to this. It rests on the float64 reference, so it cannot judge fp64 data.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from bnaudit_reference import float64

from bnaudit.cases.case import Case, Conventions
from bnaudit.floats.arrays import Array, decode, round_to, ulp
from bnaudit.floats.formats import Format
from bnaudit.norms.ops import OPS
from bnaudit.results import LIMIT

_ENOUGH = 1 << 14  # elements
_SAME_BITS = 0.995  # of them; fp32 statistics put the rest on the other side of a rounding boundary


def reference_arguments(case: Case, conventions: Conventions) -> dict[str, Any]:
    """The case as either reference takes it."""
    tensors = {name: decode(tensor) for name, tensor in case.tensors().items()}
    options = {
        "momentum": case.momentum,
        "eps": case.eps,
        "biased_running_var": conventions.biased_running_var,
    }
    if case.grouping.spans_batch:
        return {**tensors, **options, "relu": case.relu, "training": case.training}
    if conventions.one_plus_weight and "weight" in tensors:
        tensors["weight"] = 1 + tensors["weight"]
    if conventions.rounds_sum and "z" in tensors:
        tensors |= {"x": round_to(tensors["x"] + tensors["z"], case.format), "z": 0 * tensors["z"]}
    return {**tensors, **options, "view": case.grouping.view, "centred": OPS[case.op].centred}


def by_reference(
    reference: ModuleType, case: Case, conventions: Conventions, **more: Any
) -> dict[str, Array]:
    function = reference.batch_norm if case.grouping.spans_batch else reference.normalise
    answers: dict[str, Array] = function(**reference_arguments(case, conventions) | more)
    return answers


def is_rounded_before_weight(case: Case, conventions: Conventions, y: Array) -> bool:
    """Whether y has the very bits of that convention. Many a slight fault would only fit its allowance."""
    samples, groups, members, image = case.grouping.view
    if case.weight is None or case.grouping.spans_batch or case.format.itemsize > 2:
        return False
    view = min(samples, -(-_ENOUGH // (case.x.size // samples))), groups, members, image
    few = {name: t.reshape(samples, -1)[: view[0]] for name, t in case.tensors().items() if t.ndim > 1}
    x = decode(few["x"]) + (decode(few["z"]) if "z" in few else 0)
    x = round_to(x, case.format) if conventions.rounds_sum else x
    xh = float64.normalise(x, view=view, centred=OPS[case.op].centred, eps=case.eps)["y"].reshape(view)
    weight, bias = (
        0 if t is None else decode(t).reshape(groups, members, 1) for t in (case.weight, case.bias)
    )
    product = round_to(xh, case.format) * (weight + conventions.one_plus_weight)
    got = round_to(decode(y.reshape(samples, -1)[: view[0]]), case.format).reshape(view)
    forms = (round_to(each + bias, case.format) for each in (product, round_to(product, case.format)))
    return any((got == form).mean() >= _SAME_BITS for form in forms)


class PlainMeasure:
    """The measure of one case, in plain NumPy.

    `exact` and `sensitivity` map each output's name to float64 values.

    For a fused case, pass the kernel's outputs, since its own ReLU mask stands near the kink.
    """

    def __init__(self, case: Case, conventions: Conventions, outputs: dict[str, Array] | None = None) -> None:
        self._accumulator = case.format.accumulator
        if outputs and "x_plus_z" not in outputs:  # so no gradient came that way
            case = replace(case, dsum=None)
        self._evaluate(case, conventions)
        if case.relu and outputs and case.dy is not None:
            before_relu = by_reference(float64, case, conventions, relu=False, dy=None)["y"]
            # The mask is read from dz, since a positive y can round to 0. Where it agrees with the kernel's
            # own y it stands, so that one error in y is not charged to every gradient too.
            kernel_open = decode(outputs.get("dz", outputs["y"])) != 0
            near_kink = np.abs(before_relu) <= LIMIT * self._unit("y") + ulp(0.0, case.format) / 2
            follows_y = kernel_open == (decode(outputs["y"]) > 0)
            mask = np.where(near_kink | follows_y, kernel_open, before_relu > 0)
            self._evaluate(case, conventions, mask=mask)

    def _evaluate(self, case: Case, conventions: Conventions, **mask: Array) -> None:
        exact, given = (
            by_reference(float64, case, conventions, **mask),
            reference_arguments(case, conventions),
        )
        view, spans_batch, centred = case.grouping.view, case.grouping.spans_batch, OPS[case.op].centred
        slack, tiny = LIMIT * self._accumulator.unit_roundoff, self._accumulator.smallest_normal

        def m(values: Array) -> Array:
            return np.asarray(values.mean(axis=(0, 2, 3) if spans_batch else (2, 3), keepdims=True))

        def total(values: Array) -> Array:
            return np.asarray(values.sum(axis=(0, 3)))

        def tensor(name: str) -> Array:
            return np.reshape(given.get(name, np.zeros(view)), view)

        def vector(name: str, default: float = 0.0) -> Array:
            return np.reshape(given.get(name, np.full(case.channels, default)), (1, *view[1:3], 1))

        def half_ulp(values: Array) -> Array:
            """What a declared rounding to the data's format may cost."""
            return np.asarray(case.format.unit_roundoff * (abs(values) + case.format.smallest_normal))

        def rounded(values: Array) -> Array:
            """That rounding itself, for sums: half a ULP for each term would excuse a 16-bit accumulator.

            Overflow is left to the scorer, which then judges no gradient.
            """
            step = ulp(values, case.format)
            return np.asarray(np.rint(values / step) * step)

        def is_sure(values: Array, sensitivity: Array) -> Array:
            """Whether every sound kernel's version of a value rounds to the same number."""
            return np.asarray(rounded(values - slack * sensitivity) == rounded(values + slack * sensitivity))

        x, z = (tensor("x"), tensor("z")) if spans_batch else (tensor("x") + tensor("z"), 0.0)
        weight, old_mean, old_var = vector("weight", 1.0), vector("running_mean"), vector("running_var")
        size = 1 + abs(weight - 1) if conventions.one_plus_weight else abs(weight)
        mean = m(x) * centred if case.training else old_mean
        c = x - mean
        var = m(c * c) if case.training else old_var
        invstd = (var + case.eps) ** -0.5
        xh = c * invstd

        s_mean = m(abs(x)) * centred if case.training else abs(mean)
        s_var = 2 * m(abs(c * x)) + var + slack * s_mean**2 if case.training else var
        r = np.maximum(np.maximum(0, var - slack * s_var) + case.eps, 1e-40 * var) ** -0.5
        rho = 1 + s_var * r**2 / 2
        s_xh = r * (abs(x) + s_mean) + abs(xh) * rho
        bessel = 1 if conventions.biased_running_var else case.n / max(case.n - 1, 1)
        flipped = conventions.momentum_weights_old  # which costs a rounding of 1 - momentum
        s = {
            "y": size * s_xh + abs(vector("bias")) + abs(z),
            "x_plus_z": abs(x),
            "save_mean": s_mean,
            "save_invstd": s_var if conventions.saves_variance else r * rho,
            "running_mean": abs(old_mean) + case.momentum * s_mean.mean(0) + flipped * abs(mean.mean(0)),
            "running_var": abs(old_var) + bessel * (case.momentum * s_var + flipped * var).mean(0),
        }
        excused = {}
        if conventions.rounds_before_weight:
            excused["y"] = abs(weight) * half_ulp(xh) + ("bias" in given) * half_ulp(weight * xh)
        if conventions.saves_variance and case.training:
            exact["save_invstd"] = var.ravel()
        if "dx" in exact:
            dy = tensor("dy") * (np.reshape(mask.get("mask", exact["y"] > 0), view) if case.relu else 1)
            g, passed_on = size * abs(dy), tensor("dsum")
            s |= {"dbias": total(abs(dy)), "dweight": total(abs(dy) * s_xh)}
            s["dx"] = abs(exact["dx"].reshape(view) - passed_on) * rho + abs(passed_on)
            if case.training:
                through_variance = s_xh * abs(m(weight * dy * xh)) + (abs(xh) + slack * s_xh) * m(g * s_xh)
                s["dx"] += r * (g + m(g) * centred + through_variance) + tiny * abs(c)
            s["dz"] = abs(dy) if spans_batch else s["dx"]
        if "dx" in exact and conventions.rounds_before_weight:
            # In a sum, a declared rounding counts as what it comes to. Only unsure terms get a bound.
            sure = is_sure(weight * dy, g)
            moved, bound = sure * (rounded(weight * dy) - weight * dy), ~sure * half_ulp(g)
            of_mean, along = abs(m(moved)) + m(bound), abs(m(moved * xh)) + m(bound * abs(xh))
            excused["dx"] = excused["dz"] = invstd * (half_ulp(g) + of_mean * centred + abs(xh) * along)
            sure = is_sure(xh, s_xh)
            terms = dy * rounded(xh), rounded(dy * rounded(xh))
            shift = np.maximum(*(abs(total(sure * (term - dy * xh))) for term in terms))
            excused["dweight"] = shift + total(
                ~sure * (abs(dy) * half_ulp(xh) + (dy != 0) * half_ulp(dy * xh))
            )
        self.exact = exact
        self.sensitivity = {name: s[name].reshape(value.shape) for name, value in exact.items()}
        self._excused = {
            name: excused[name].reshape(exact[name].shape) for name in excused.keys() & exact.keys()
        }

    def _rounding(self, name: str, fmt: Format) -> Array:
        excused = self._excused.get(name, 0.0)
        return np.asarray(ulp(abs(self.exact[name]) + excused, fmt) / 2 + excused)

    def _unit(self, name: str) -> Array:
        u, tiny = self._accumulator.unit_roundoff, self._accumulator.smallest_normal
        return np.asarray(u * self.sensitivity[name] + tiny)

    def allowance(self, name: str, fmt: Format) -> Array:
        return np.asarray(self._rounding(name, fmt) + LIMIT * self._unit(name))

    def ratios(self, name: str, got: Array, fmt: Format) -> Array:
        """Each element's ratio, for float64 values that were stored as `fmt`."""
        exact = self.exact[name]
        with np.errstate(over="ignore"):
            return np.asarray(
                np.maximum(0, np.abs(got - exact) - self._rounding(name, fmt)) / self._unit(name)
            )
