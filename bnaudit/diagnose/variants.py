"""Faulty formulas, each a change to a step or two. One that predicts a kernel's outputs names its fault."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from bnaudit.arrays import Array, round_to, ulp
from bnaudit.diagnose.formula import Fold, Hold, Steps
from bnaudit.formats import BF16, FP16, FP32, FP64, Format
from bnaudit.outputs import OUTPUTS
from bnaudit.recipe import Recipe

_USUAL_CONSTANTS = (1e-5, 1e-3, 1e-4, 1e-6, 1e-7, 1e-8, 1e-10, 1e-12)  # that kernels have for an eps


def _moderate(recipe: Recipe) -> Recipe:
    """Other values, at unit scale. At the ends of a range, every formula gives 0 or inf."""
    running = recipe.running if recipe.training else "matching"
    return recipe.but(scale=0, spread=0, gradient_scale=0, running=running, seed=recipe.seed + 1)


def _without_outliers(recipe: Recipe) -> Recipe:
    return _moderate(recipe).but(eps=1e-5, values="normal" if recipe.has_outlier else recipe.values)


def _centred(recipe: Recipe) -> Recipe:
    return _moderate(recipe).but(values="normal", offset=0, eps=1e-5)


def _variance_near_eps(recipe: Recipe, constant: float = 0.0) -> Recipe:
    return _moderate(recipe).but(
        values="normal", offset=0, scale=math.floor(math.log2(max(recipe.eps, constant)) / 2)
    )


def _half_subnormal(recipe: Recipe) -> Recipe:
    edge = recipe.format.min_exponent
    return _moderate(recipe).but(values="normal", offset=0, scale=edge, gradient_scale=edge)


def _tiny_results(recipe: Recipe) -> Recipe:
    return _moderate(recipe).but(weights="tiny", gradient_scale=min(recipe.gradient_scale, 0))


@dataclass(frozen=True)
class Variant:
    cause: str
    words: str  # completes "a batch norm that ..."
    steps: Steps
    # Turns a failing input into another, on which this variant and its rivals differ.
    telling: Callable[[Recipe], Recipe] = _without_outliers


def _eps_variant(words: str, std: Callable[[Array, float], Array], constant: float = 0.0) -> Variant:
    return Variant("eps_handling", words, Steps(std=std), partial(_variance_near_eps, constant=constant))


def _with_constant(constant: float) -> Iterator[Variant]:
    yield _eps_variant(
        f"takes eps = {constant:g} in place of the one given",
        lambda var, eps: np.sqrt(var + constant),
        constant,
    )
    yield _eps_variant(
        f"raises eps to at least {constant:g}", lambda var, eps: np.sqrt(var + max(eps, constant)), constant
    )
    yield _eps_variant(
        f"raises the variance to at least {constant:g}",
        lambda var, eps: np.sqrt(np.maximum(var, constant) + eps),
        constant,
    )


def _eps_variants() -> Iterator[Variant]:
    yield _eps_variant("adds eps outside the square root", lambda var, eps: np.sqrt(var) + eps)
    yield _eps_variant("takes max(var, eps) for var + eps", lambda var, eps: np.sqrt(np.maximum(var, eps)))
    yield _eps_variant("leaves eps out", lambda var, eps: np.sqrt(var))
    yield _eps_variant("adds eps twice", lambda var, eps: np.sqrt(var + 2 * eps))
    for constant in _USUAL_CONSTANTS:
        yield from _with_constant(constant)


def _gradient_variants() -> Iterator[Variant]:
    changes = {
        "leaves the mean's term out of dx": Steps(
            through_statistics=lambda dbias, dweight, xh, n: xh * dweight / n
        ),
        "leaves the variance's term out of dx": Steps(
            through_statistics=lambda dbias, dweight, xh, n: dbias / n
        ),
        "uses the other mode's formula for dx, training for eval or the reverse": Steps(
            other_mode_backward=True
        ),
        "divides the sums in dx by n - 1": Steps(
            through_statistics=lambda dbias, dweight, xh, n: (dbias + xh * dweight) / max(n - 1, 1)
        ),
        "leaves the weight out of dx": Steps(gain=lambda weight, invstd: invstd),
        "lets the gradient through a shut ReLU": Steps(relu_masks_gradient=False),
    }
    return (Variant("gradient_formula", words, steps, _centred) for words, steps in changes.items())


def _rounded_statistics(output: str, low: Hold) -> Iterator[tuple[str, Steps]]:
    """Roundings of the mean, the spread and the folded constants: each alone, and then in pairs."""
    means = {"the mean": Steps(mean=low), "the mean (once the variance is known)": Steps(saved_mean=low)}
    spreads = {
        "1/std": Steps(invstd=low),
        "the variance": Steps(var=low),
        "the standard deviation": Steps(std=lambda var, eps: low(np.sqrt(var + eps))),
        "the variance and 1/std": Steps(var=low, invstd=low),
        "each step from the variance to 1/std": Steps(
            var=low, std=lambda var, eps: low(np.sqrt(low(var + eps))), invstd=low
        ),
    }
    folds = {
        "a in x*a + b": Steps(fold=Fold(a=low, b_from_held_a=True)),
        "b in x*a + b": Steps(fold=Fold(b=low)),
        "a and b in x*a + b": Steps(fold=Fold(a=low, b=low)),
        "a, and b made from it, in x*a + b": Steps(fold=Fold(a=low, b=low, b_from_held_a=True)),
        "a, b and x*a in x*a + b": Steps(fold=Fold(a=low, b=low, product=low)),
        "the weight and the bias": Steps(parameters=low),
    }
    kinds = means, {} if OUTPUTS[output].statistic == "mean" else spreads, folds if output == "y" else {}
    choices = product(*([None, *kind.items()] for kind in kinds))
    mixes = [[rounding for rounding in choice if rounding] for choice in choices]
    yield from (mix[0] for mix in mixes if len(mix) == 1)
    for (first, first_steps), (second, second_steps) in (mix for mix in mixes if len(mix) == 2):
        yield f"{first} and {second}", first_steps | second_steps


def _rounding_variants(output: str, narrow: Format) -> Iterator[Variant]:
    low = partial(round_to, fmt=narrow)
    accumulations = {
        "its sums": Steps(sums=low),
        "its sums and their quotients": Steps(sums=low, mean=low, var=low),
        "the backward pass's sums": Steps(gradient_sums=low),
        "each squared deviation": Steps(squares=low),
        "each deviation and its square": Steps(deviations=low, squares=low),
    }
    elements = {
        "the normalised value, before the weight and the bias,": Steps(xh=low),
        "the normalised value and its product with the weight": Steps(xh=low, weighted=low),
        "its result, before z is added,": Steps(before_z=low),
    }
    for cause, roundings in (
        ("low_precision_statistics", _rounded_statistics(output, low)),
        ("low_precision_accumulation", accumulations.items()),
        ("output_rounding", elements.items()),
    ):
        yield from (Variant(cause, f"rounds {what} to {narrow.name}", steps) for what, steps in roundings)
    yield _eps_variant(f"rounds eps to {narrow.name}", lambda var, eps: np.sqrt(var + low(eps)))


def _truncated(values: Array, fmt: Format) -> Array:
    spacing = ulp(values, fmt)
    return np.asarray(np.clip(np.trunc(values / spacing) * spacing, -fmt.largest, fmt.largest))


def _flushed(values: Array, fmt: Format) -> Array:
    return np.where(np.abs(values) < fmt.smallest_normal, 0.0, values)


def variants(output: str, data: Format) -> Iterator[Variant]:
    """Those that could touch `output`, the simplest first."""
    kind, flush = OUTPUTS[output], partial(_flushed, fmt=data)
    if output == "running_var":
        words = "uses the other of the biased and the unbiased variance for running_var"
        yield Variant("variance_convention", words, Steps(other_running_variance=True), _centred)
    if kind.role != "running" and kind.statistic != "mean":
        words = "normalises with the unbiased variance"
        yield Variant("variance_convention", words, Steps(normalises_unbiased=True), _centred)
        yield from _eps_variants()
    if not kind.statistic:
        words = "takes the other mode's statistics, running for batch or the reverse"
        yield Variant("mode_handling", words, Steps(other_mode_statistics=True), _centred)
        truncate = partial(_truncated, fmt=data)
        yield Variant("output_rounding", "truncates its result toward zero", Steps(result=truncate))
        yield Variant(
            "range_overflow", "flushes subnormal results to zero", Steps(result=flush), _tiny_results
        )
    yield Variant("range_overflow", "reads subnormal inputs as zero", Steps(inputs=flush), _half_subnormal)
    if kind.role == "gradient":
        yield from _gradient_variants()
    for narrow in {FP64: (FP32,), BF16: (BF16, FP16)}.get(data, (FP16, BF16)):
        yield from _rounding_variants(output, narrow)
