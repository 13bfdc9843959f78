"""Experiments for values that are held with too few digits, or too little range."""

import math

import numpy as np

from bnaudit.arrays import Array
from bnaudit.diagnose.arithmetic import FEW_ROUNDINGS, on_exact_sums
from bnaudit.diagnose.causes import Explanation
from bnaudit.diagnose.fits import scatter
from bnaudit.diagnose.lab import SMALL_SHAPE, Lab, Trial, with_rows
from bnaudit.diagnose.simplify import LONG, is_large, plain
from bnaudit.diagnose.symptom import Symptom, capped_ratio
from bnaudit.inputs.shapes import Shape
from bnaudit.outputs import BACKWARD, FULL_SIZE, GRADIENT_SUMS, MEANS, VARIANCES
from bnaudit.recipe import PLAIN_SHAPE, Recipe
from bnaudit.results import LIMIT
from bnaudit.wording import capped

_NARROW_FORMAT_RATIO = 4 * LIMIT  # the least that a rounding to 16 bits shows as
_ROOMY = 100  # values in a channel: enough that a fit of two or three numbers cannot hide anything


def _roomy_trial(lab: Lab, symptom: Symptom) -> Trial | None:
    own = symptom.recipe
    if own.values in ("constant", "two_valued", "sparse", "integers"):  # a line fits so few distinct values
        varied = symptom.seen_in(lab.measure(own.but(values="normal")))
        own = varied.recipe if varied else own
    longer = (own.shape[0] * -(-_ROOMY // own.n), *own.shape[1:])
    for shape in (own.shape,) if own.n >= _ROOMY else (PLAIN_SHAPE, longer, own.shape):
        trial = lab.trial(lab.widened(own.but(shape=shape), 8), symptom.output)
        if trial and symptom.seen_in(trial.measurement):
            return trial
    return None


def _in_rank(shape: Shape, rank: int) -> Shape:
    """A rank-4 shape with the same n in another rank, since the rank can pick the kernel."""
    batch, channels, height, width = shape
    folded = {2: (batch * height * width, channels), 3: (batch, channels, height * width)}
    return folded.get(rank, (*shape, 1)[:rank])


def _with_sixteen_values(lab: Lab, own: Recipe) -> Recipe:
    """A plain input with n = 16, since dividing by that needs no rounding."""
    shape = own.shape if lab.path.compiles else _in_rank((4, 64, 2, 2), len(own.shape))
    return plain(own).but(shape=shape, running=own.running)


def _signs(recipe: Recipe) -> Array:
    return np.tile(np.resize([1.0, -1.0], recipe.n), (recipe.channels, 1))


def _backward_cause(lab: Lab, symptom: Symptom) -> Explanation:
    """Tell a rounded statistic from a rounded sum, in the backward pass.

    With x = ±3, ±5 and so on, 1/std needs rounding, while the normalised values and their sums do not.
    """
    recipe = _with_sixteen_values(lab, symptom.recipe)
    trial = None
    if recipe.training and symptom.output != "dbias":
        x = _signs(recipe) * np.arange(3, 2 * recipe.channels + 3, 2)[:, None]
        dy = np.random.default_rng(0).integers(-3, 4, x.shape).astype(float)
        trial = lab.trial(recipe, symptom.output, with_rows(lab.values(recipe), x=x, dy=dy))
    has_sums = recipe.training or symptom.output in GRADIENT_SUMS
    if not has_sums or (trial and not symptom.is_gone_in(trial.measurement)):
        return Explanation("low_precision_statistics", "The error stays where no sum needs rounding.")
    return Explanation("low_precision_accumulation", "The error comes from the backward pass's sums.")


def _needs_a_rounded_mean(lab: Lab, symptom: Symptom) -> bool:
    """Whether the error comes from rounding the mean, and not its sum.

    Twelve integers away from zero add up exactly in 16 bits, while their mean needs rounding.
    """
    own = symptom.recipe
    recipe = lab.widened(plain(own).but(shape=_in_rank(SMALL_SHAPE, len(own.shape))), 16)
    deviations = _signs(recipe)
    deviations[:, :5] += np.random.default_rng(0).integers(0, 2, (recipe.channels, 5))
    far, near = (
        lab.trial(recipe, symptom.output, with_rows(lab.values(recipe), x=deviations + centre))
        for centre in (128 if own.dtype == "fp16" else 16, 0)
    )
    seen = symptom.seen_in(far.measurement) if far else None
    return bool(
        seen and near and seen.capped_ratio > 8 * capped_ratio(near.measurement.outputs[symptom.output])
    )


def _forward_cause(lab: Lab, symptom: Symptom) -> Explanation:
    own = symptom.recipe
    trial = on_exact_sums(lab, _with_sixteen_values(lab, own), symptom.output, 1) if own.training else None
    if not trial or not symptom.is_gone_in(trial.measurement):
        words = "The error is the same for a whole channel, and stays where no sum needs rounding."
    elif _needs_a_rounded_mean(lab, symptom):
        words = "The error stays on integers whose sum is exact in 16 bits, and whose mean is not."
    else:
        words = "The error vanishes on a few integers whose sums are exact in 16 bits."
        return Explanation("low_precision_accumulation", words)
    return Explanation("low_precision_statistics", words)


def by_precision(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for a rounding to a 16-bit format, which has a known size and shows on short channels too."""
    own, output = symptom.recipe, symptom.output
    roundings = FEW_ROUNDINGS * (
        1 if output in FULL_SIZE else math.sqrt(own.n)
    )  # a sum has one at every step
    largest = 2 * roundings * (2.0**-11 if own.dtype == "fp16" else 2.0**-8)
    if symptom.capped_ratio < _NARROW_FORMAT_RATIO or symptom.share > largest or own.n > 1 << 12:
        return None
    unit_scale = own.but(scale=0, spread=0, gradient_scale=0)
    if unit_scale != own and symptom.is_gone_in(lab.measure(unit_scale)):
        return None  # a lack of digits is the same at any scale, unlike a lack of range
    size = f"{symptom.describe()}, which is {capped(symptom.error.size_ulps)} ULP of {own.dtype} at its size"
    if output in FULL_SIZE:
        if (trial := _roomy_trial(lab, symptom)) is None:
            return None
        if (share := scatter(trial, output)) > 0.005:
            words = f"{size}. {share:.0%} of its elements fit no choice of mean and variance."
            return Explanation("output_rounding", words)
    cause, words = _backward_cause(lab, symptom) if output in BACKWARD else _forward_cause(lab, symptom)
    return Explanation(cause, f"{size}. {words}")


def by_overflowing_sum(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for a sum that is held in fp16 and overflows.

    Terms of 1,024 fit fp16, and so does a sum of 12. A sum of 105 does not.
    """
    own, outcomes = symptom.recipe, []
    if own.dtype != "fp16" or not symptom.error.non_finite or not own.training:
        return None
    if symptom.output in MEANS and own.n > LONG:
        short = lab.measure(own.but(shape=_in_rank(SMALL_SHAPE, len(own.shape))))
        if short and symptom.output in short.outputs and not short.outputs[symptom.output].non_finite:
            words = f"On values of one size, {symptom.output} is finite at n = 12, and not at n = {own.n:,}"
            return Explanation(
                "low_precision_accumulation", f"{words}, where only their sum is out of range."
            )
    for shape in (PLAIN_SHAPE, SMALL_SHAPE):
        recipe = plain(own).but(shape=_in_rank(shape, len(own.shape)))
        rows = 32 * _signs(recipe)
        z = {"z": np.full(rows.shape, 8.0)} if lab.path.fused else {}
        trial = lab.trial(recipe, symptom.output, with_rows(lab.values(recipe), x=rows, dy=rows, **z))
        outcomes.append(trial and bool(trial.measurement.outputs[symptom.output].non_finite))
    if outcomes != [True, False]:
        return None
    words = f"With x and dy of ±32, {symptom.output} is finite at n = 12, and not at n = 105"
    return Explanation("low_precision_accumulation", f"{words}, where only their sums pass fp16's range.")


def _is_fixed_point(lab: Lab, recipe: Recipe) -> bool:
    """Whether the kernel accumulates in fixed point.

    Fixed point loses bits with each halving; a float keeps all of them until it runs out.
    """
    lost = {}
    for scale in range(-2, -24, -2):
        measurement = lab.measure(plain(recipe).but(scale=scale))
        symptoms = Symptom.all_in(measurement) if measurement else []
        if partly := [s.capped_ratio for s in symptoms if s.output in VARIANCES and s.share < 0.5]:
            lost[scale] = max(partly)
    if len(lost) < 3 or max(lost.values()) < 16 * lost[max(lost)]:
        return False
    return max(lost) >= -8 or recipe.dtype != "fp16"  # subnormals fade out gradually too, but no sooner


def by_magnitude(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for overflow or underflow, by rescaling the input.

    Batch norm hardly cares about scale, so a kernel that does has run out of range.
    """
    own = symptom.recipe
    weights = "normal" if own.weights in ("tiny", "large") else own.weights
    unit = own.but(scale=0, spread=0, gradient_scale=0, weights=weights, eps=1e-5)
    if not own.training:
        unit = unit.but(running="matching")
    lowered = [lab.rescaled(unit, -max(min(unit.magnitude, 12), 4))] if is_large(unit) else []
    candidates = (r for r in (unit, *lowered) if r != own)
    if not (rescaled := next((r for r in candidates if symptom.is_gone_in(lab.measure(r))), None)):
        return None
    if (left := symptom.seen_in(lab.measure(rescaled))) and left.error.size_ulps > FEW_ROUNDINGS:
        return None  # another fault is at work, and its error may be all that overflowed
    changed = {
        "scale": f"x near 2^{own.magnitude}",
        "gradient_scale": f"dy near 2^{own.gradient_scale}",
        "weights": f"{own.weights} weights",
        "spread": f"channels down to 2^{own.scale - own.spread}",
    }
    where = " and ".join(w for axis, w in changed.items() if getattr(own, axis) != getattr(rescaled, axis))
    if not where and not symptom.error.non_finite:
        return None
    seen = f"With {where or 'these inputs'}, {symptom.describe()}; rescaled, the error is gone."
    if own.scale - own.spread < 0 and own.training and _is_fixed_point(lab, own):
        words = f"{seen} It grows steadily as x shrinks, as in fixed point."
        return Explanation("low_precision_accumulation", words)
    return Explanation("range_overflow", seen)
