"""Explanations from the numbers that a kernel returned: which other formula do they follow?"""

import numpy as np

from bnaudit.arrays import format_of, round_to, ulp
from bnaudit.diagnose.causes import Explanation
from bnaudit.diagnose.formula import Rows, predict
from bnaudit.diagnose.lab import Lab, Trial, as_rows
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom, capped_ratio
from bnaudit.diagnose.variants import Variant, variants
from bnaudit.outputs import RUNNING_STATISTICS, channel_of
from bnaudit.results import LIMIT

_LONGEST_FOR_ALL_VARIANTS, _LONGEST_FOR_ANY = 1 << 12, 1 << 17
_LONGEST_FOR = {"range_overflow": _LONGEST_FOR_ANY, "low_precision_accumulation": 1 << 15}
_EXPLAINED = 32  # a variant must shrink the error this many times
_CHANNELS = 8
# The share of elements so near a rounding boundary that the order of an fp32 sum decides their side.
_ON_A_BOUNDARY = 0.01


class _Fitting:
    """One output of a trial, in some of its channels, ready to be held against many variants."""

    def __init__(self, trial: Trial, output: str, first_channels: int) -> None:
        error = trial.measurement.outputs[output]
        worst = channel_of(output, error.index)
        channels = sorted({worst, *range(min(trial.case.channels, first_channels))})
        self._trial, self._output, self._rows = trial, output, Rows.of(trial.case, channels)
        self._format, self._got = format_of(trial.arrays[output]), trial.got(output)[channels]
        unit = (trial.allowance(output) - ulp(trial.exact(output), self._format) / 2)[channels] / LIMIT
        self._slack = unit * max(LIMIT, capped_ratio(error) / _EXPLAINED)

    def fits(self, variant: Variant) -> bool:
        """Whether the kernel would be sound, or far nearer to it, if the variant were the right answer."""
        got, fmt = self._got, self._format
        predicted = predict(
            self._trial.case, self._trial.conventions, variant.steps, self._output, self._rows
        )
        off, step = np.abs(got - predicted) - self._slack, ulp(predicted, fmt)
        close = off <= step / 2
        if variant.cause == "output_rounding" and np.mean(~close) <= _ON_A_BOUNDARY:
            close = off <= step
        if close.all() or np.isfinite(got[~close]).any():
            return bool(close.all())
        return np.array_equal(got[~close], round_to(predicted, fmt)[~close], equal_nan=True)


def by_variant(lab: Lab, symptom: Symptom) -> Explanation | None:
    recipe, output = symptom.recipe, symptom.output
    first = lab.trial(recipe, output) if recipe.n <= _LONGEST_FOR_ANY else None
    if not first or not symptom.seen_in(first.measurement):
        return None
    worst_channel, several = _Fitting(first, output, 0), _Fitting(first, output, _CHANNELS)
    for variant in variants(output, recipe.format):
        if recipe.n > _LONGEST_FOR.get(variant.cause, _LONGEST_FOR_ALL_VARIANTS):
            continue  # the others do not need a long channel to show
        if not (worst_channel.fits(variant) and several.fits(variant)):
            continue
        second = lab.trial(variant.telling(lab.widened(recipe, _CHANNELS)), output)
        if (
            second
            and symptom.seen_in(second.measurement)
            and _Fitting(second, output, _CHANNELS).fits(variant)
        ):
            words = f"On two inputs, {output} matches a batch norm that {variant.words}."
            return Explanation(variant.cause, words)
    return None


def by_running_update(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Fit new = kept * old + step * batch across the channels."""
    output, momentum = symptom.output, symptom.recipe.momentum
    if output not in RUNNING_STATISTICS:
        return None
    recipe = lab.widened(plain(symptom.recipe), _CHANNELS).but(momentum=momentum, running="matching")
    trial = lab.trial(recipe, output)
    if recipe.channels < 3 or not trial or not symptom.seen_in(trial.measurement):
        return None
    x, old, got = as_rows(trial.case.x), as_rows(getattr(trial.case, output)), trial.got(output)
    batch = x.mean(1) if output == "running_mean" else x.var(1, ddof=not lab.conventions.biased_running_var)
    basis = np.column_stack([old, batch])
    if not np.isfinite(got).all():
        return None
    (kept, step), *_ = np.linalg.lstsq(basis, got[:, 0])
    left = np.abs(basis @ (kept, step) - got[:, 0]).max()
    off = np.abs(got - trial.exact(output)).max()
    y = trial.measurement.outputs["y"]
    # What also spoils y is in the batch's statistic, not in the update; and rounding is no convention.
    if (
        left > off / 8
        or off < np.abs(got).max() / 128
        or (y.verdict == "wrong" and abs(kept + momentum - 1) < 0.02)
    ):
        return None
    fitted = f"With momentum {momentum:g}, {output} becomes {kept:.3g} * old + {step:.3g} * batch"
    if abs(kept - 1) + abs(step) < 0.004:
        return Explanation(
            "state_corruption", f"In training with momentum {momentum:g}, {output} is not updated."
        )
    mean_is_fine = capped_ratio(trial.measurement.outputs.get("running_mean")) < symptom.capped_ratio / 16
    if output == "running_var" and mean_is_fine and abs(kept + momentum - 1) < 0.02:
        return Explanation("variance_convention", f"{fitted} at n = {recipe.n}, while running_mean is right.")
    return Explanation("momentum_convention", f"{fitted}.")


def scatter(trial: Trial, output: str) -> float:
    """The share of elements that no choice of the channel's statistics could explain.

    Whatever the statistics, y is linear in x, and dx in x and dy. What is left was done to single elements.
    """
    case, got, allowance = trial.case, trial.got(output), trial.allowance(output)
    x, y = as_rows(case.x), trial.got("y")
    is_open = y > 0 if case.relu else np.ones(x.shape, bool)
    columns, used = [np.ones_like(x), x - x.mean(1, keepdims=True)], np.isfinite(got)
    if output == "y":
        got, used = got - (0 if case.z is None else as_rows(case.z)), used & is_open
    elif case.dy is not None:
        columns.append(as_rows(case.dy) * is_open)
    left_over = []
    for c in range(min(case.channels, _CHANNELS)):
        basis = np.column_stack([column[c] / allowance[c] for column in columns])[used[c]]
        wanted = (got[c] / allowance[c])[used[c]]
        basis = basis / np.maximum(np.abs(basis).max(0, initial=0), 1e-300)
        left_over.append(np.abs(basis @ np.linalg.lstsq(basis, wanted)[0] - wanted) > 1.25)
    return float(np.concatenate(left_over).sum() / max(sum(map(len, left_over)), 1))
