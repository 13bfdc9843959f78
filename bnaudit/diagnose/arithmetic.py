"""Proof by values that switch one rounding on or off: cancellation, long or narrow sums, and 1/sqrt."""

import math
from functools import partial

import numpy as np

from bnaudit.arrays import Array, round_to
from bnaudit.diagnose.causes import Outcome, Proof, RuledOut, proved
from bnaudit.diagnose.lab import Lab, Trial, as_rows, with_rows
from bnaudit.diagnose.pattern import scatter
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import CLEAR, Symptom, capped_ratio
from bnaudit.ops import OPS
from bnaudit.outputs import BACKWARD, MEANS, VARIANCES
from bnaudit.recipe import SHARING_STRIDES, Recipe
from bnaudit.results import LIMIT
from bnaudit.wording import capped, relative

_BLOCK = 4099  # longer rows repeat, which is cheaper to build
_OPEN = 4.0  # a z that holds the ReLU open
_OFF_CENTRE = 4  # |mean|/std below which cancellation cannot reach the limit
_TELLING_CHANNELS = 0.25  # in the rest, the roundings may cancel by luck
_MORE_THAN_ROUNDING = 2.0**-6  # no format or hardware estimate of 1/sqrt is coarser


def balanced_integers(
    recipe: Recipe, largest: int, share: float = 1.0, *, by_parameter: bool = False
) -> Array:
    """Rows of small integers that sum to zero, in no order. All but `share` of them are zero."""
    count, n = (recipe.channels, recipe.terms) if by_parameter else (recipe.rows, recipe.n)
    random, block = np.random.default_rng(recipe.seed), min(n, _BLOCK)
    rows = np.zeros((count, block))
    pairs = max(1, int(block * share) // 2) if block > 1 else 0
    rows[:, :pairs] = random.integers(1, largest + 1, (count, pairs))
    rows[:, pairs : 2 * pairs] = -rows[:, :pairs]
    repeated = np.tile(random.permuted(rows, axis=1), n // block)
    return np.pad(repeated, ((0, 0), (0, n % block)))


def unshared(recipe: Recipe) -> Recipe:
    """The recipe with strides under which each element can have a value of its own."""
    shared = {name: "stepped" for name in ("x", "dy", "z") if recipe.strides.of(name) in SHARING_STRIDES}
    return recipe.but(strides=type(recipe.strides)(**vars(recipe.strides) | shared))


def on_rows(lab: Lab, recipe: Recipe, output: str, **rows: Array) -> Trial | None:
    """A call on values of our own, with any ReLU held open."""
    values = lab.values(recipe)
    z = {} if values.z is None else {"z": np.full((recipe.rows, recipe.n), _OPEN * values.relu)}
    return lab.trial(recipe, output, with_rows(values, **z | rows))


def _implied_statistics(trial: Trial, recipe: Recipe) -> tuple[Array, Array]:
    """The errors of the mean and the variance that the kernel used, for weight 1 and bias 0."""
    x, y = as_rows(trial.case.x, trial.case), trial.got("y") - (_OPEN if trial.case.relu else 0)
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
    if "running_var" in far.arrays and recipe.parameter_format.itemsize > 2 and recipe.grouping.pools:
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


def by_cancellation(lab: Lab, symptom: Symptom) -> Outcome:
    own = symptom.recipe
    if symptom.output in (*MEANS, "dbias") or not own.training or own.n < 2 or not OPS[own.op].centred:
        return None
    if not _is_gone_once_centred(lab, symptom):
        return RuledOut("cancellation")
    probes = [lab.widened(unshared(plain(own))).but(weights="initial", running="zero", seed=0)]
    if not own.grouping.pools:  # of very many short rows some cancel by luck, where a few exact ones do not
        probes.append(lab.widened(lab.on_plain_shapes(probes[0])[0]))
    for recipe in probes:
        for is_uneven in (False, True)[: 1 + (2 < recipe.n <= _BLOCK)]:
            if moved := lab.once(("moved", recipe, is_uneven), partial(_when_moved, lab, recipe, is_uneven)):
                words = f"{moved}. With each channel's mean taken off, {symptom.output} is right here too."
                return proved(by_cancellation, "one_pass_variance", words, stage="statistics")
    return RuledOut("cancellation")


def by_first_value(lab: Lab, symptom: Symptom) -> Outcome:
    """A one-pass variance around the channel's first value cancels when that value is far out."""
    own = symptom.recipe
    if symptom.output in (*MEANS, "dbias") or not own.training or own.strides.x in SHARING_STRIDES:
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
    words = f"With an outlier as a channel's first value {symptom.describe()}, and so on a fresh input"
    return proved(
        by_first_value,
        "one_pass_variance",
        f"{words}. As its second, it does no harm.",
        "shifted",
        stage="statistics",
        title="Cancellation: the variance is taken in one pass, around the first value",
    )


def _errors_of_inverse_std(lab: Lab, own: Recipe, gain: float, seed: int) -> Array | None:
    """The relative error of 1/std in each channel, where the mean and the variance are exact."""
    recipe = own.but(
        weights="initial", running="zero", eps=own.eps if lab.path.compiles else 1e-12, seed=seed
    )
    deviations = balanced_integers(own, 3) * (2 * np.arange(own.channels) + 3)[:, None] * gain
    dy = np.random.default_rng(seed).permuted(np.sign(deviations), axis=1) + 2 * np.sign(deviations)
    trial = on_rows(lab, recipe, "y", x=deviations, dy=dy)
    if not trial or any(
        trial.measurement.outputs[n].exceeds() for n in trial.arrays if n.startswith("running")
    ):
        return None
    # A sum has more digits than a 16-bit y. If it uses another 1/std, nothing is proved.
    name = "dweight" if "dweight" in trial.arrays and own.format.itemsize == 2 else "y"
    got, exact = (side(name) - _OPEN * (trial.case.relu and name == "y") for side in (trial.got, trial.exact))
    return np.asarray((got * exact).sum(1) / (exact * exact).sum(1) - 1)


def _is_a_gain(lab: Lab, symptom: Symptom, most: float) -> bool:
    """Whether the output is right but for a factor in each channel, within `most` of 1."""
    trial = lab.trial(symptom.recipe, symptom.output)
    if not trial or symptom.output not in ("y", "save_invstd", "dweight", "dx") or symptom.is_non_finite:
        return False
    trial = trial.around_worst(symptom.output)
    is_small = symptom.capped_ratio * symptom.recipe.format.accumulator.unit_roundoff <= 4 * most
    return is_small and (symptom.output != "y" or scatter(trial, "y") == 0)


def by_inverse_std(lab: Lab, symptom: Symptom) -> Outcome:
    """An estimate of 1/sqrt errs by the variance's significand alone, and irregularly."""
    own = symptom.recipe
    if symptom.output not in ("y", "save_invstd"):
        return None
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
        return RuledOut("an inexact 1/sqrt")

    def again(lab: Lab, other: Symptom) -> Proof | None:
        return proof if _is_a_gain(lab, other, most) else None

    words = (
        f"Where the mean and the variance are exact, 1/std is off by up to {capped(most / unit)} units of "
        "roundoff. Fresh values with 16 times the variance gave the same error in each channel."
    )
    title = f"1/sqrt(var + eps) is good to only about {-math.log2(most):.0f} bits"
    remedy = "Take a full-precision rsqrt, or add a Newton step to the estimate."
    proof = Proof("low_precision_statistics", words, again, "estimate", "normalisation", title, remedy)
    return again(lab, symptom)


def _normalised_in_backward(lab: Lab, recipe: Recipe, dy_value: float) -> tuple[Array, Array] | None:
    """The normalised value that the backward pass has, which is dweight for a lone dy; and the true one."""
    dy = np.zeros((recipe.channels, recipe.n))
    dy[:, recipe.n // 3] = dy_value
    trial = on_rows(lab, recipe, "dweight", dy=dy)
    if not trial or trial.measurement.outputs["y"].exceeds():
        return None
    return trial.got("dweight") / dy_value, trial.exact("dweight") / dy_value


def by_saved_value(lab: Lab, symptom: Symptom) -> Outcome:
    """The backward pass has a noisy normalised value, which no rounding of its products or sums explains."""
    own = symptom.recipe
    if symptom.output not in BACKWARD or symptom.output == "dbias" or own.parameter_format.itemsize == 2:
        return None
    if capped_ratio(symptom.measurement.outputs.get("dbias")) > LIMIT:
        return None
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
        return RuledOut("a degraded value saved for the backward pass")
    words = (
        "On a fresh input y is right. With a single dy that is not 0, dweight shows the normalised value "
        f"that the backward pass has: it is off by up to {relative(most)}, either way, whatever that dy is."
    )
    return proved(by_saved_value, "degraded_saved_value", words, "backward_sums", stage="backward_sums")
