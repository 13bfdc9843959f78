"""Proof by reading out what the kernel holds: its 1/sqrt, and what it saves for the backward pass."""

import math

import numpy as np

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.error_pattern import scatter
from bnaudit.diagnose.experiments.probes import OPEN, balanced_integers, on_rows, unshared
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import CLEAR, Symptom, capped_ratio
from bnaudit.floats.arrays import Array
from bnaudit.inputs.grid import fitted
from bnaudit.norms.outputs import BACKWARD, RUNNING_STATISTICS
from bnaudit.results import LIMIT
from bnaudit.wording import capped, relative

_MORE_THAN_ROUNDING = 2.0**-6  # no format or hardware estimate of 1/sqrt is coarser


def _errors_of_inverse_std(lab: Lab, own: Recipe, gain: float, seed: int) -> Array | None:
    """The relative error of 1/std in each channel, where the mean and the variance are exact."""
    recipe = own.but(
        weights="initial", running="zero", eps=own.eps if lab.path.compiles else 1e-12, seed=seed
    )
    deviations = balanced_integers(own, 3) * (2 * np.arange(own.channels) + 3)[:, None] * gain
    dy = np.random.default_rng(seed).permuted(np.sign(deviations), axis=1) + 2 * np.sign(deviations)
    trial = on_rows(lab, recipe, "y", x=deviations, dy=dy)
    if not trial or any(
        trial.measurement.outputs[n].exceeds() for n in trial.arrays if n in RUNNING_STATISTICS
    ):
        return None
    # A sum has more digits than a 16-bit y. If it uses another 1/std, nothing is proved.
    name = "dweight" if "dweight" in trial.arrays and own.format.itemsize == 2 else "y"
    got, exact = (side(name) - OPEN * (trial.case.relu and name == "y") for side in (trial.got, trial.exact))
    return np.asarray((got * exact).sum(1) / (exact * exact).sum(1) - 1)


def _as_a_gain(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """The proof, if the output is right but for a factor in each channel that its error could explain."""
    trial = lab.trial(symptom.recipe, symptom.output)
    if not trial or symptom.output not in ("y", "save_invstd", "dweight", "dx") or symptom.is_non_finite:
        return None
    trial = trial.around_worst(symptom.output)
    is_small = (
        symptom.capped_ratio * symptom.recipe.format.accumulator.unit_roundoff <= 4 * known.largest_error
    )
    return known if is_small and (symptom.output != "y" or scatter(trial, "y") == 0) else None


def _by_inverse_std(lab: Lab, symptom: Symptom) -> Outcome:
    """An estimate of 1/sqrt errs by the variance's significand alone, and irregularly."""
    own = symptom.recipe
    shape = own.shape if lab.path.compiles or own.n > 8 else lab.on_plain_shapes(own)[0].shape
    recipe = lab.widened(unshared(plain(own)).but(shape=shape, training=True, seed=0))
    if not symptom.seen_in(lab.measure(recipe)):
        return None  # an estimate errs on any values
    first, second = (_errors_of_inverse_std(lab, recipe, gain, seed) for gain, seed in ((1, 1), (4, 2)))
    if first is None or second is None or len(first) < 4:
        return None
    most, unit = float(np.abs(first).max()), own.format.accumulator.unit_roundoff
    is_irregular = np.abs(np.diff(first, 2)).mean() > most / 8
    if not (
        CLEAR * unit < most < _MORE_THAN_ROUNDING
        and is_irregular
        and np.abs(first - second).max() < most / 16
    ):
        return REFUTED

    words = (
        f"Where the mean and the variance are exact, 1/std is off by up to {capped(most / unit)} units of "
        "roundoff. Fresh values with 16 times the variance gave the same error in each channel."
    )
    title = f"1/sqrt(var + eps) is good to only about {-math.log2(most):.0f} bits"
    remedy = "Take a full-precision rsqrt, or add a Newton step to the estimate."
    proof = Proof(
        "low_precision_statistics", words, "estimate", "normalisation", title, remedy, largest_error=most
    )
    return _as_a_gain(lab, symptom, proof)


def _normalised_in_backward(lab: Lab, recipe: Recipe, dy_value: float) -> tuple[Array, Array] | None:
    """The normalised value that the backward pass has, which is dweight for a lone dy; and the true one."""
    dy = np.zeros((recipe.channels, recipe.n))
    dy[:, recipe.n // 3] = dy_value
    trial = on_rows(lab, recipe, "dweight", dy=dy)
    if not trial or trial.measurement.outputs["y"].exceeds():
        return None
    return trial.got("dweight") / dy_value, trial.exact("dweight") / dy_value


def _by_saved_value(lab: Lab, symptom: Symptom) -> Outcome:
    """The backward pass has a noisy normalised value, which no rounding of its products or sums explains."""
    own = symptom.recipe
    recipe = lab.widened(unshared(own)).but(frozen=(), gradient_scale=0, seed=own.seed + 1)
    recipe = recipe.but(weights="normal") if own.weights == "absent" else recipe
    once, thrice = (_normalised_in_backward(lab, recipe, value) for value in (1.0, 1.3125))
    if not once or not thrice or len(once[0]) < 8:
        return None
    error, unit = (once[0] - once[1]) / (np.abs(once[1]) + 1), own.format.accumulator.unit_roundoff
    most, gain = float(np.abs(error).max()), once[0] / once[1] - 1
    is_noise = gain.min() < 0 < gain.max() and error.min() < 0 < error.max()
    is_before_the_product = np.abs(once[0] - thrice[0]).max() < most / 16
    if not (
        CLEAR * unit * (1 + own.offset) < most < 8 * _MORE_THAN_ROUNDING
        and is_noise
        and is_before_the_product
    ):
        return REFUTED
    # Near std = 1, a wrong power of the std looks like noise too. But noise does not grow with the scale.
    scaled = _normalised_in_backward(lab, fitted(recipe.but(scale=recipe.scale + 4)), 1.0)
    if scaled and (np.abs(scaled[0] - scaled[1]) / (np.abs(scaled[1]) + 1)).max() > 4 * most:
        return REFUTED
    words = (
        "On a fresh input y is right. With a single dy that is not 0, dweight shows the normalised value "
        f"that the backward pass has: it is off by up to {relative(most)}, either way, whatever that dy is."
    )
    return Proof("degraded_saved_value", words, "backward_sums", stage="backward_sums")


def _rests_on_a_saved_value(lab: Lab, symptom: Symptom) -> bool:
    has_right_sums = capped_ratio(symptom.measurement.outputs.get("dbias")) <= LIMIT
    is_readable = lab.op.spans_batch and symptom.recipe.parameter_format.itemsize > 2
    return is_readable and has_right_sums and symptom.output in BACKWARD and symptom.output != "dbias"


# Both have been tried on seeded faults of batch norm alone.
INVERSE_STD = Experiment(
    name="an inexact 1/sqrt",
    applies=lambda lab, symptom: lab.op.spans_batch and symptom.output in ("y", "save_invstd"),
    run=_by_inverse_std,
    confirm=_as_a_gain,
)
SAVED_VALUE = Experiment(
    name="a degraded value saved for the backward pass", applies=_rests_on_a_saved_value, run=_by_saved_value
)
