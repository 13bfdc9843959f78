"""Experiments for faults of arithmetic: cancellation and long sums."""

import math

import numpy as np

from bnaudit.arrays import Array
from bnaudit.diagnose.causes import Explanation
from bnaudit.diagnose.fits import scatter
from bnaudit.diagnose.lab import Lab, Trial, as_rows, with_rows
from bnaudit.diagnose.simplify import LONG, is_large, plain
from bnaudit.diagnose.symptom import Symptom, capped_ratio
from bnaudit.outputs import BACKWARD, FULL_SIZE, GRADIENT_SUMS, MEANS, VARIANCES
from bnaudit.recipe import Recipe
from bnaudit.results import LIMIT
from bnaudit.wording import capped

_SHORT = 48  # a serial sum of so few values stays within the limit
_BLOCK = 4099  # longer rows repeat, which is cheaper to build
_OPEN = 4.0  # a z that holds the ReLU open
FEW_ROUNDINGS = 8  # in ULPs


def _balanced_integers(recipe: Recipe, largest: int, share: float = 1.0) -> Array:
    """Rows of small integers that sum to zero, in no order. All but `share` of them are zero."""
    random, block = np.random.default_rng(recipe.seed), min(recipe.n, _BLOCK)
    rows = np.zeros((recipe.channels, block))
    pairs = max(1, int(block * share) // 2)
    rows[:, :pairs] = random.integers(1, largest + 1, (recipe.channels, pairs))
    rows[:, pairs : 2 * pairs] = -rows[:, :pairs]
    repeated = np.tile(random.permuted(rows, axis=1), recipe.n // block)
    return np.pad(repeated, ((0, 0), (0, recipe.n % block)))


def _implied_statistics(trial: Trial, recipe: Recipe) -> tuple[Array, Array]:
    """The errors of the mean and the variance that the kernel used, for weight 1 and bias 0."""
    x, y = as_rows(trial.case.x), trial.got("y") - (_OPEN if trial.case.relu else 0)
    var = x.var(1) + recipe.eps
    exact = (x - x.mean(1, keepdims=True)) / np.sqrt(var)[:, None]
    gain = y.std(1) / exact.std(1)
    mean_error = (exact.mean(1) - y.mean(1) / gain) * np.sqrt(var)
    if "running_var" in trial.arrays:  # it starts from zero
        ddof = not trial.conventions.biased_running_var
        return mean_error, trial.got("running_var")[:, 0] / recipe.momentum - x.var(1, ddof=ddof)
    return mean_error, var * (gain**-2 - 1)


def by_cancellation(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for cancellation in a one-pass variance.

    Move a channel away from zero, keeping its sum exact. Only a one-pass variance then loses digits.
    """
    own = symptom.recipe
    is_off_centre = own.offset or own.values == "constant"
    if symptom.output in (*MEANS, "dbias") or not own.training or own.n < 2 or not is_off_centre:
        return None
    recipe, precision = lab.widened(plain(own), 16).but(weights="initial"), own.format.accumulator.precision
    digits = min(own.format.precision, precision // 2 + 1, precision - own.n.bit_length())
    deviations = _balanced_integers(recipe, 1, 1 / 8) if digits < 12 else _balanced_integers(recipe, 3)
    found = _when_moved(lab, recipe, deviations, digits)
    if not found and 2 < own.n <= 1 << 12:  # some forms cancel only the mean's own rounding error
        deviations[:, 0] += 1
        found = _when_moved(lab, recipe, deviations, digits)
    return found


def _when_moved(lab: Lab, recipe: Recipe, deviations: Array, digits: int) -> Explanation | None:
    unit = 2.0**-6 if recipe.dtype == "fp16" else 1.0  # so that sums of squares stay small
    centres = np.round(np.random.default_rng(0).uniform(0.55, 0.95, (recipe.channels, 1)) * 2**digits)
    values = lab.values(recipe)
    z = {"z": np.full(deviations.shape, _OPEN)} if values.relu else {}
    far, near = (
        lab.trial(recipe, "y", with_rows(values, x=unit * (deviations + c), **z)) for c in (centres, 0)
    )
    if not far or not near or not np.isfinite(near.got("y")).all():
        return None
    if "running_mean" in far.arrays and not np.isfinite(far.got("running_mean")).all():
        return None
    mean_error, var_error = np.subtract(_implied_statistics(far, recipe), _implied_statistics(near, recipe))
    std, offset = unit * deviations.std(1), float((centres[:, 0] / deviations.std(1)).mean())
    mean_error = np.nan_to_num(np.abs(mean_error) / std)
    var_error = np.nan_to_num(np.abs(var_error) / std**2, nan=1.0)
    expected = recipe.format.accumulator.unit_roundoff * offset**2
    telling = (var_error > 4 * mean_error * (1 + mean_error)) & (var_error > min(expected / 32, 0.01))
    is_over_limit = any(capped_ratio(far.measurement.outputs.get(o)) > LIMIT for o in ("y", *VARIANCES))
    if telling.mean() < 0.25 or not is_over_limit:
        return None
    return Explanation(
        "one_pass_variance",
        f"Moving the same deviations from mean 0 to |mean|/std = {offset:,.0f} puts the variance off by "
        f"{min(var_error[telling].max(), 99):.1%}, far more than the mean's own error explains.",
    )


def by_first_value(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for a variance that is shifted by the channel's first value.

    A one-pass variance around the first value cancels when that value is far out.
    """
    own = symptom.recipe
    if own.values != "outlier_first" or symptom.output in (*MEANS, "dbias") or lab.path.compiles:
        return None
    recipe, ratios = plain(own).but(shape=(8, 16, 15, 17), scale=-2), []
    values = lab.values(recipe)
    for place in (0, 1):
        x = np.random.default_rng(0).standard_normal((recipe.channels, recipe.n)) / 4
        x[:, place] = 63.9
        trial = lab.trial(recipe, "y", with_rows(values, x=x))
        ratios.append(
            max(capped_ratio(trial.measurement.outputs.get(o)) for o in ("y", *VARIANCES))
            if trial
            else math.nan
        )
    if not ratios[0] > max(4 * LIMIT, 8 * ratios[1]):
        return None
    first, second = map(capped, ratios)
    words = f"An outlier as a channel's first value gives a ratio of {first}, and as its second {second}."
    return Explanation("one_pass_variance", words)


def on_exact_sums(lab: Lab, recipe: Recipe, output: str, offset: int) -> Trial | None:
    """A call on integers whose sums, and sums of squares, are exact in fp32."""
    integers = _balanced_integers(recipe, 2)
    if output in MEANS and recipe.n <= _SHORT:
        integers[:, 0] += 1 + np.arange(recipe.channels) % 15  # or every channel would have one mean
    dy = np.roll(integers, 1, 0)[:, ::-1] + (offset > 1)
    return lab.trial(recipe, output, with_rows(lab.values(recipe), x=integers + offset, dy=dy))


def _is_in_the_sums(lab: Lab, symptom: Symptom, shortest: Symptom) -> bool:
    """Whether an error that grows with n comes from rounding in the sums.

    It rules out two other reasons to fail only at large n: a sum that overflows, and a rare bad element.
    """
    own = symptom.recipe
    # Scaling by a power of two changes no rounding.
    step = -3 if is_large(own) or own.gradient_scale > 4 else 3
    if symptom.is_gone_in(lab.measure(lab.rescaled(own, step).but(gradient_scale=own.gradient_scale + step))):
        return False
    trial = lab.trial(shortest.recipe, symptom.output) if symptom.output in FULL_SIZE else None
    return trial is None or scatter(trial, symptom.output) == 0


def by_length(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for rounding that piles up in long sums."""
    own, output = symptom.recipe, symptom.output
    if own.n <= _SHORT or (not own.training and output not in GRADIENT_SUMS):
        return None
    # Smaller errors count too: the steps between the first that fails and the last are the evidence.
    shortest, short = symptom, own
    while (shorter := lab.shorter(short, 4)) != short and short.n > _SHORT:
        short = shorter
        shortest = symptom.seen_in(lab.measure(short)) or shortest
    at_short = lab.measure(lab.widened(short, 8))
    if short == own or not at_short or not at_short.outputs:
        return None
    if (still := symptom.seen_in(at_short)) and still.capped_ratio > min(
        8 * LIMIT, symptom.capped_ratio / 16
    ):
        return None
    grows = f"{symptom.describe()} at n = {own.n:,}, and is sound or nearly so at n = {short.n}"
    if not _is_in_the_sums(lab, symptom, shortest):
        return None
    trial = on_exact_sums(lab, lab.widened(plain(own), 16), output, 3)
    if trial is None:
        return None
    watched = (output, *(GRADIENT_SUMS[:1] if output in BACKWARD else ()), *MEANS, *VARIANCES)
    newly = [o for o in watched if capped_ratio(at_short.outputs.get(o)) <= LIMIT]
    on_integers = max((capped_ratio(trial.measurement.outputs.get(o)) for o in newly), default=0.0)
    if on_integers <= LIMIT:
        return Explanation(
            "serial_summation", f"{grows}. The error vanishes on integers that add up exactly."
        )
    on_plain = symptom.seen_in(lab.measure(plain(shortest.recipe)))
    if on_plain is None or on_plain.capped_ratio <= 2 * math.sqrt(on_plain.recipe.n):
        if on_integers <= own.n / 8:
            return Explanation("serial_summation", f"{grows}. The error sets in gradually.")
    elif own.n > LONG and on_plain.share <= FEW_ROUNDINGS * 2.0**-8:
        words = f"The error sets in at once near n = {shortest.recipe.n:,}, even on small integers."
        return Explanation("low_precision_accumulation", f"{grows}. {words}")
    return None
