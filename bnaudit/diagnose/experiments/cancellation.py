"""Proof of a one-pass variance, which cancels when the values lie far from where it measures them."""

from functools import partial

import numpy as np

from bnaudit.cases.recipe import SHARING_STRIDES, Recipe
from bnaudit.diagnose.experiments.probes import BLOCK, OPEN, balanced_integers, on_rows, unshared
from bnaudit.diagnose.lab import Lab, Trial, as_rows, with_rows
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom, capped_ratio
from bnaudit.floats.arrays import Array, round_to
from bnaudit.norms.outputs import MEANS, VARIANCES
from bnaudit.results import LIMIT
from bnaudit.wording import relative

_OFF_CENTRE = 4  # |mean|/std below which cancellation cannot reach the limit
_TELLING_CHANNELS = 0.25  # in the rest, the roundings may cancel by luck


def _implied_statistics(trial: Trial, recipe: Recipe) -> tuple[Array, Array]:
    """The errors of the mean and the variance that the kernel used, for weight 1 and bias 0."""
    x, y = as_rows(trial.case.x, trial.case), trial.got("y") - (OPEN if trial.case.relu else 0)
    var = x.var(1) + recipe.eps
    exact = (x - x.mean(1, keepdims=True)) / np.sqrt(var)[:, None]
    gain = y.std(1) / exact.std(1)
    return (exact.mean(1) - y.mean(1) / gain) * np.sqrt(var), var * (gain**-2 - 1)


def _when_moved(lab: Lab, recipe: Recipe, is_uneven: bool) -> str:
    """Move exact deviations away from zero, keeping their sum exact. Only a one-pass variance suffers."""
    precision = recipe.format.accumulator.precision
    digits = min(recipe.format.precision, precision // 2 + 1, precision - recipe.n.bit_length())
    deviations = balanced_integers(recipe, 1, 1 / 8) if digits < 12 else balanced_integers(recipe, 3)
    deviations[:, 0] += is_uneven  # some forms cancel only the mean's own rounding error
    unit = 2.0**-6 if recipe.dtype == "fp16" else 1.0  # so that sums of squares stay small
    centres = np.round(np.random.default_rng(0).uniform(0.55, 0.95, (recipe.rows, 1)) * 2**digits)
    far, near = (on_rows(lab, recipe, "y", x=unit * (deviations + centre)) for centre in (centres, 0))
    if not far or not near or not np.isfinite(near.got("y")).all():
        return ""
    if "running_mean" in far.arrays and not np.isfinite(far.got("running_mean")).all():
        return ""
    mean_error, var_error = np.subtract(_implied_statistics(far, recipe), _implied_statistics(near, recipe))
    # It has more digits than y.
    if "running_var" in far.arrays and recipe.parameter_format.itemsize > 2 and recipe.grouping.spans_batch:
        var_error = (far.got("running_var") / near.got("running_var") - 1)[:, 0] * (unit * deviations).var(1)
    std, offset = unit * deviations.std(1), float((centres[:, 0] / deviations.std(1)).mean())
    mean_error, var_error = (
        np.nan_to_num(np.abs(mean_error) / std),
        np.nan_to_num(var_error / std**2, nan=-1.0),
    )
    expected = recipe.format.accumulator.unit_roundoff * offset**2
    telling = np.abs(var_error) > np.maximum(4 * mean_error * (1 + mean_error), min(expected / 32, 0.01))
    is_over_limit = any(capped_ratio(far.measurement.outputs.get(o)) > LIMIT for o in ("y", *VARIANCES))
    # Zeros that are counted as values also add a multiple of mean², but always upward, and far more of it.
    is_padding = var_error.min() > offset**2 / (4 * recipe.n)
    if telling.mean() < _TELLING_CHANNELS or not is_over_limit or is_padding:
        return ""
    return (
        f"Moving exact deviations from mean 0 to |mean|/std = {offset:,.0f} puts the variance off by "
        f"{relative(np.abs(var_error[telling]).max())}, though the mean is right"
    )


def _is_gone_once_centred(lab: Lab, symptom: Symptom) -> bool:
    values = lab.values(symptom.recipe)
    x = as_rows(values.x, values)
    centres = round_to(x.mean(1, keepdims=True), values.format)
    if not (np.abs(centres[:, 0]) > _OFF_CENTRE * x.std(1)).any():
        return False
    centred = lab.trial(symptom.recipe, symptom.output, with_rows(values, x=x - centres))
    return bool(centred and symptom.is_gone_in(centred.measurement))


def _by_cancellation(lab: Lab, symptom: Symptom) -> Outcome:
    own = symptom.recipe
    if not _is_gone_once_centred(lab, symptom):
        return REFUTED
    probes = [lab.widened(unshared(plain(own))).but(weights="initial", running="zero", seed=0)]
    if (
        not own.grouping.spans_batch
    ):  # of very many short rows some cancel by luck, where a few exact ones do not
        probes.append(lab.widened(lab.on_plain_shapes(probes[0])[0]))
    for recipe in probes:
        for is_uneven in (False, True)[: 1 + (2 < recipe.n <= BLOCK)]:
            if moved := lab.once(("moved", recipe, is_uneven), partial(_when_moved, lab, recipe, is_uneven)):
                words = (
                    f"{moved}. With each {lab.op.unit}'s mean taken off, {symptom.output} is right here too."
                )
                return Proof("one_pass_variance", words, stage="statistics")
    return REFUTED


def _by_first_value(lab: Lab, symptom: Symptom) -> Outcome:
    """A one-pass variance around the channel's first value cancels when that value is far out."""
    own = symptom.recipe
    if own.strides.x in SHARING_STRIDES:
        return None
    x = as_rows((values := lab.values(own)).x, values)
    places = np.abs(x - x.mean(1, keepdims=True)).argmin(1)
    if own.n < LIMIT or not (np.abs(x[:, 0] - x.mean(1)) > _OFF_CENTRE * x.std(1)).any():
        return None
    # Second place, which is as early in any sum, must be as good as any other.
    x[:, [0, 1]] = x[:, [1, 0]]
    rows = np.arange(len(x))
    x[rows, 0], x[rows, np.maximum(places, 2)] = x[rows, np.maximum(places, 2)], x[rows, 0].copy()
    swapped = lab.trial(own, symptom.output, with_rows(values, x=x))
    recipe = lab.widened(plain(own)).but(seed=own.seed + 1, values="outlier_first", scale=own.scale)
    fresh = symptom.seen_in(lab.measure(recipe))
    if not (swapped and symptom.is_gone_in(swapped.measurement) and fresh):
        return None
    if any(fresh.measurement.outputs[name].exceeds() for name in MEANS if name in fresh.measurement.outputs):
        return None  # the first value is dropped or counted twice
    words = f"With an outlier as a {lab.op.unit}'s first value {symptom.describe()}, and so on a fresh input"
    return Proof(
        "one_pass_variance",
        f"{words}. As its second, it does no harm.",
        "shifted",
        stage="statistics",
        title="The variance is computed in one pass around the first value, which cancels",
    )


def _rests_on_a_variance(lab: Lab, symptom: Symptom) -> bool:
    own = symptom.recipe
    return lab.op.centred and own.training and own.n > 1 and symptom.output not in (*MEANS, "dbias")


OFF_CENTRE = Experiment(name="cancellation", applies=_rests_on_a_variance, run=_by_cancellation)
FIRST_VALUE = Experiment(
    name="cancellation around the first value", applies=_rests_on_a_variance, run=_by_first_value
)
