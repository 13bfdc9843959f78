"""The measure in whole-tensor NumPy: slow, and short enough to check against docs/measure.md by eye.

The tests hold the fused scorer to this. It rests on the float64 reference, so it cannot judge fp64 data.
"""

from typing import Any

import numpy as np
from bnaudit_reference import float64

from bnaudit.arrays import Array, decode, per_channel, ulp
from bnaudit.case import Case, Conventions
from bnaudit.formats import Format
from bnaudit.results import LIMIT


def reference_arguments(case: Case, conventions: Conventions) -> dict[str, Any]:
    """The case as either reference takes it."""
    options = {name: getattr(case, name) for name in ("relu", "training", "momentum", "eps")}
    tensors = {name: decode(tensor) for name, tensor in case.tensors().items()}
    return {**tensors, **options, "biased_running_var": conventions.biased_running_var}


class PlainMeasure:
    """The measure of one case, in plain NumPy.

    `exact` and `sensitivity` map each output's name to float64 values.

    For a fused case, pass the kernel's outputs, since its own ReLU mask stands near the kink.
    """

    def __init__(self, case: Case, conventions: Conventions, outputs: dict[str, Array] | None = None) -> None:
        self._accumulator = case.format.accumulator
        arguments = reference_arguments(case, conventions)
        self._evaluate(case, conventions, arguments)
        if case.relu and outputs and case.dy is not None:
            unrectified: dict[str, Any] = {**arguments, "relu": False, "dy": None}
            before_relu = float64.batch_norm(**unrectified)["y"]
            kernel_open = decode(outputs.get("dz", outputs["y"])) != 0
            near_kink = np.abs(before_relu) <= LIMIT * self._unit("y") + ulp(0.0, case.format) / 2
            follows_y = kernel_open == (decode(outputs["y"]) > 0)
            mask = np.where(near_kink | follows_y, kernel_open, before_relu > 0)
            self._evaluate(case, conventions, {**arguments, "mask": mask})

    def _evaluate(self, case: Case, conventions: Conventions, arguments: dict[str, Any]) -> None:
        exact = float64.batch_norm(**arguments)
        x, axes = arguments["x"], (0, *range(2, case.x.ndim))
        slack, tiny = LIMIT * self._accumulator.unit_roundoff, self._accumulator.smallest_normal

        def m(values: Array) -> Array:
            return np.asarray(values.mean(axis=axes, keepdims=True))

        def vector(name: str, default: float = 0.0) -> Array:
            return per_channel(arguments.get(name, np.full(case.channels, default)), x.ndim)

        weight, old_mean, old_var = (
            np.abs(vector("weight", 1.0)),
            vector("running_mean"),
            vector("running_var"),
        )
        mean = per_channel(exact["save_mean"], x.ndim) if case.training else old_mean
        c = x - mean
        var = m(c * c) if case.training else old_var
        xh = c / np.sqrt(var + case.eps)

        s_mean = m(abs(x)) if case.training else abs(mean)
        s_var = 2 * m(abs(c * x)) + var + slack * s_mean**2 if case.training else var
        r = np.maximum(np.maximum(0, var - slack * s_var) + case.eps, 1e-40 * var) ** -0.5
        rho = 1 + s_var * r**2 / 2
        s_xh = r * (abs(x) + s_mean) + abs(xh) * rho
        bessel = 1 if conventions.biased_running_var else case.n / max(case.n - 1, 1)
        flipped = conventions.momentum_weights_old
        s = {
            "y": weight * s_xh + abs(vector("bias")) + abs(arguments.get("z", 0.0)),
            "save_mean": s_mean,
            "save_invstd": s_var if conventions.saves_variance else r * rho,
            "running_mean": abs(old_mean) + case.momentum * s_mean + flipped * abs(mean),
            "running_var": abs(old_var) + bessel * (case.momentum * s_var + flipped * var),
        }
        if conventions.saves_variance and case.training:
            exact["save_invstd"] = var.ravel()
        if "dx" in exact:
            dy = arguments["dy"] * (arguments.get("mask", exact["y"] > 0) if case.relu else 1)
            s |= {"dz": abs(dy), "dbias": case.n * m(abs(dy)), "dweight": case.n * m(abs(dy) * s_xh)}
            s["dx"] = abs(exact["dx"]) * rho
            if case.training:
                through_variance = s_xh * abs(m(dy * xh)) + (abs(xh) + slack * s_xh) * m(abs(dy) * s_xh)
                s["dx"] += weight * r * (abs(dy) + m(abs(dy)) + through_variance) + tiny * abs(c)
        self.exact = exact
        self.sensitivity = {name: s[name].reshape(value.shape) for name, value in exact.items()}

    def _unit(self, name: str) -> Array:
        u, tiny = self._accumulator.unit_roundoff, self._accumulator.smallest_normal
        return np.asarray(u * self.sensitivity[name] + tiny)

    def allowance(self, name: str, fmt: Format) -> Array:
        return np.asarray(ulp(self.exact[name], fmt) / 2 + LIMIT * self._unit(name))

    def ratios(self, name: str, got: Array, fmt: Format) -> Array:
        """Each element's ratio, for float64 values that were stored as `fmt`."""
        exact = self.exact[name]
        with np.errstate(over="ignore"):
            return np.asarray(np.maximum(0, np.abs(got - exact) - ulp(exact, fmt) / 2) / self._unit(name))
