"""Formulas that are wrong even in exact arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnaudit.diagnose.formulas.steps import Std
from bnaudit.diagnose.formulas.variant import Variant, variants_of
from bnaudit.inputs.shapes import Shape
from bnaudit.norms.ops import Op

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6, 1e-7, 1e-8, 1e-10, 1e-12)
_USUAL_MOMENTA = (0.1, 0.01, 0.9, 0.99, 0.001, 0.999, 0.05, 0.5, 1.0)
_USUAL_CLAMPS = (3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 16.0)


def conventions(shape: Shape) -> Iterator[Variant]:
    """The two divisors of a variance, confused."""
    n = math.prod(shape) // shape[1]
    bessel = n / max(n - 1, 1)
    yield variants_of(
        "variance_convention",
        "running_update",
        remedy="Multiply the variance by n / (n - 1) for running_var, with n = x.numel() // C.",
        convention=(("biased_running_var", True),),
    )("updates running_var with the biased variance", bessel=1.0)
    tracks = variants_of(
        "variance_convention",
        "running_update",
        remedy="Multiply by n / (n - 1) once, with n = x.numel() // C.",
    )
    yield tracks("updates running_var with the unbiased variance, though declared biased", bessel=bessel)
    yield tracks("corrects running_var by n / (n - 1) twice", bessel=bessel**2)
    yield tracks("corrects running_var by (n - 1) / n", bessel=1 / bessel)
    for name, count in (("N", shape[0]), ("H·W", n // shape[0]), ("x.numel()", n * shape[1])):
        for otherwise in (1.0, 2.0):  # what becomes of a count of 1
            factor = count / (count - 1) if count > 1 else otherwise
            yield tracks(f"corrects running_var by {name} / ({name} - 1), not by n / (n - 1)", bessel=factor)
    yield variants_of("variance_convention", "statistics")(
        "normalises with the unbiased variance", used_variance=lambda var: var * n / (n - 1)
    )
    yield variants_of("variance_convention", "statistics")(
        "divides the squares by n - 1, and corrects running_var again", variance_count=max(n - 1, 1)
    )
    yield variants_of("variance_convention", "backward_sums")(
        "takes the unbiased variance in the backward pass", saved_variance=lambda var: var * bessel
    )
    dx = variants_of("wrong_count", "dx", remedy="Divide both of the sums in dx by n.")
    yield dx("divides the sum of dy in dx by n - 1, not by n", through_mean=lambda term: term * bessel)
    yield dx(
        "divides the sum of dy * x_hat in dx by n - 1, not by n", through_variance=lambda term: term * bessel
    )


def _with_constant(constant: float) -> dict[str, Std]:
    return {
        f"takes eps = {constant:g} in place of the one given": lambda v, eps: np.sqrt(v + constant),
        f"raises eps to at least {constant:g}": lambda v, eps: np.sqrt(v + max(eps, constant)),
        f"raises the variance to at least {constant:g}": lambda v, eps: np.sqrt(
            np.maximum(v, constant) + eps
        ),
    }


def _eps() -> Iterator[Variant]:
    forms: dict[str, Std] = {
        "adds eps outside the square root": lambda var, eps: np.sqrt(var) + eps,
        "uses max(var, eps) instead of var + eps": lambda var, eps: np.sqrt(np.maximum(var, eps)),
        "leaves eps out": lambda var, eps: np.sqrt(var),
        "uses max(std, eps) instead of sqrt(var + eps)": lambda var, eps: np.maximum(np.sqrt(var), eps),
        "adds eps twice": lambda var, eps: np.sqrt(var + 2 * eps),
        "squares eps": lambda var, eps: np.sqrt(var + eps**2),
    }
    for constant in _USUAL_EPS:
        forms |= _with_constant(constant)
    for words, std in forms.items():
        yield variants_of("eps_handling", "normalisation")(words, std=std)
        yield variants_of("eps_handling", "backward_sums")(f"{words}, in the backward pass", backward_std=std)
    tracks = variants_of(
        "eps_handling",
        "running_update",
        remedy="Update running_var with the variance alone, and add eps only under the square root.",
    )
    yield tracks("updates running_var with var + eps", tracked_variance=lambda var, eps: var + eps)


def _running_update() -> Iterator[Variant]:
    yield variants_of("momentum_convention", "running_update", convention=(("momentum", "old"),))(
        "weights the old value by momentum, not the batch", update=lambda old, new, m: m * old + (1 - m) * new
    )
    moves = variants_of("momentum_convention", "running_update")
    for fixed in _USUAL_MOMENTA:
        yield moves(
            f"takes momentum = {fixed:g} in place of the one given",
            update=lambda old, new, m, fixed=fixed: (1 - fixed) * old + fixed * new,
        )
    yield moves("does not decay the old running statistics", update=lambda old, new, m: old + m * new)
    yield moves("adds the whole batch statistic", update=lambda old, new, m: (1 - m) * old + new)
    spoils = variants_of(
        "state_corruption", "running_update", remedy="Update them once in each training call."
    )
    declare = (
        "In training, update the tensors that are passed in, and not a copy such as .float() can make. "
        "If the kernel is meant to keep none, declare @bnaudit.kernel(track_running_stats=False)."
    )
    yield variants_of("state_corruption", "running_update", remedy=declare)(
        "does not update the running statistics", update=lambda old, new, m: old
    )
    yield spoils(
        "updates the running statistics twice", update=lambda old, new, m: new + (1 - m) ** 2 * (old - new)
    )
    tracks = variants_of(
        "variance_convention", "running_update", remedy="Track the unbiased variance itself."
    )
    for name, tracked in {
        "the standard deviation": lambda var, eps: np.sqrt(var),
        "sqrt(var + eps)": lambda var, eps: np.sqrt(var + eps),
        "1/std": lambda var, eps: 1 / np.sqrt(var + eps),
    }.items():
        for bessel in (None, 1.0):
            yield tracks(f"updates running_var with {name}", tracked_variance=tracked, bessel=bessel)


def _normalisation() -> Iterator[Variant]:
    mode = variants_of("mode_handling", "normalisation")
    declare = (
        "Use the batch's statistics in training, and the running ones in eval mode. "
        "If it is meant for one mode, declare @bnaudit.kernel(modes=...)."
    )
    yield variants_of("mode_handling", "normalisation", remedy=declare)(
        "normalises in {mode} mode with the statistics of {other} mode", other_mode_statistics=True
    )
    yield mode("normalises with the running statistics after updating them", updated_statistics=True)
    signs = variants_of(
        "parameter_handling",
        "normalisation",
        mechanism="sign",
        remedy="Keep the sign of the weight.",
        needs_negative_weight=True,
    )
    yield signs("uses |weight| for the weight", weight=lambda weight, eps: np.abs(weight))
    yield signs("uses |weight| + eps for the weight", weight=lambda weight, eps: np.abs(weight) + eps)
    yield signs("takes a negative weight for 0", weight=lambda weight, eps: np.maximum(weight, 0))
    applies = variants_of("parameter_handling", "normalisation")
    yield applies("adds eps to the weight", weight=lambda weight, eps: weight + eps)
    yield applies("leaves the weight out", weight=lambda weight, eps: np.ones_like(weight))
    yield applies("takes a weight of 0 for 1", weight=lambda weight, eps: np.where(weight == 0, 1, weight))
    yield applies("leaves the bias out", bias=lambda bias, weight: 0 * bias)
    yield applies("adds the bias twice", bias=lambda bias, weight: 2 * bias)
    yield applies("subtracts the bias", bias=lambda bias, weight: -bias)
    yield applies("adds the bias before it multiplies by the weight", bias=lambda bias, weight: bias * weight)
    yield applies(
        "leaves the weight and the bias out",
        weight=lambda weight, eps: np.ones_like(weight),
        bias=lambda bias, weight: 0 * bias,
    )
    saves = variants_of(
        "variance_convention", "normalisation", remedy="Return 1/sqrt(var + eps) as save_invstd."
    )
    as_variance = saves("returns the variance as save_invstd", returned_invstd=lambda invstd, var: var)
    yield replace(as_variance, convention=(("saves_variance", True),))
    yield saves(
        "returns the standard deviation as save_invstd", returned_invstd=lambda invstd, var: 1 / invstd
    )
    clamps = variants_of("range_overflow", "normalisation", mechanism="clamp", remedy="Do not clamp it.")
    for top in _USUAL_CLAMPS:
        yield clamps(
            f"clamps the normalised value to ±{top:g}", xh=lambda xh, top=top: np.clip(xh, -top, top)
        )


def _gradients() -> Iterator[Variant]:
    dx = variants_of("gradient_formula", "dx")
    yield dx("leaves the mean's term out of dx", through_mean=np.zeros_like)
    yield dx("leaves the variance's term out of dx", through_variance=np.zeros_like)
    yield dx("computes dx in {mode} mode with the formula for {other} mode", other_mode_backward=True)
    for factor, verb in ((-1, "adds"), (2, "doubles"), (0.5, "halves")):
        scaled = lambda value, factor=factor: factor * value  # noqa: E731
        yield dx(f"{verb} the mean's term in dx", through_mean=scaled)
        yield dx(f"{verb} the variance's term in dx", through_variance=scaled)
        yield dx(f"{verb} both terms in dx", through_mean=scaled, through_variance=scaled)
    yield dx("leaves the weight out of dx", gain=lambda weight, invstd: invstd)
    yield dx("uses |weight| in dx", gain=lambda weight, invstd: np.abs(weight) * invstd)
    yield dx("applies the weight twice in dx", gain=lambda weight, invstd: weight**2 * invstd)
    yield dx("leaves 1/std out of dx", gain=lambda weight, invstd: weight)
    yield dx("applies 1/std twice in dx", gain=lambda weight, invstd: weight * invstd**2)
    sums = variants_of("gradient_formula", "backward_sums")
    masks = "Add z before the ReLU, and set dy to 0 where y is 0. That is dz, and the other gradients' dy."
    yield variants_of("gradient_formula", "backward_sums", remedy=masks)(
        "lets the gradient through the ReLU where y is 0", relu_masks_gradient=False
    )
    yield sums("sums dy * x for dweight", dweight_term=lambda dy, xh, x, invstd: dy * x)
    yield sums("leaves the mean out of dweight", dweight_term=lambda dy, xh, x, invstd: dy * x * invstd)
    yield sums("leaves 1/std out of dweight", dweight_term=lambda dy, xh, x, invstd: dy * xh / invstd)
    yield sums("applies 1/std twice in dweight", dweight_term=lambda dy, xh, x, invstd: dy * xh * invstd)
    for factor, words in ((0, "returns 0 for"), (2, "doubles"), (-1, "negates")):
        scaled = lambda value, factor=factor: factor * value  # noqa: E731
        yield sums(f"{words} dbias", returned_dbias=scaled)
        yield sums(f"{words} dweight", returned_dweight=scaled)
    mode = variants_of(
        "mode_handling", "backward_sums", remedy="Differentiate with the statistics that normalised x."
    )
    for which, name in (("batch", "batch's"), ("running", "old running"), ("updated", "updated running")):
        variant = mode(f"takes the {name} statistics in the backward pass", backward_statistics=which)
        yield variant
        yield replace(variant, steps=replace(variant.steps, other_mode_backward=True))


def variants() -> Iterator[Variant]:
    for family in (_eps, _running_update, _normalisation, _gradients):
        yield from family()


def of_other_ops(op: Op) -> Iterator[Variant]:
    if op.centred:
        words, remedy = "leaves the mean in, as an RMS norm does", "Subtract the mean before squaring."
    else:
        words, remedy = "subtracts the mean, as a layer norm does", "Square x itself, and subtract no mean."
    centres = variants_of("variance_convention", "statistics", mechanism="centring", remedy=remedy)
    yield centres(words, other_centring=True)
    yield variants_of(
        "parameter_handling",
        "normalisation",
        remedy="Multiply by the weight itself.",
        convention=(("one_plus_weight", True),),
    )("multiplies by 1 + weight", weight=lambda weight, eps: 1 + weight)
    yield variants_of("gradient_formula", "dx")(
        "applies the weight after the sums in dx", weight_after_sums=True
    )
