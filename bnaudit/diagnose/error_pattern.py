"""What an error looks like, for an engineer who has no cause to go on."""

import math

import numpy as np

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import TYPICAL_OFFSET, TYPICAL_SCALE
from bnaudit.diagnose.causes import Kind
from bnaudit.diagnose.formulas.steps import Inputs
from bnaudit.diagnose.lab import Lab, Trial
from bnaudit.diagnose.symptom import Symptom
from bnaudit.floats.arrays import Array, decode, encode, format_of
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import GRADIENT_SUMS, RUNNING_STATISTICS

_OFF_THE_LINE = 1.25  # allowances, since the fit is itself a little off
_FAR_OFF = 8  # allowances
_MOST_OF_A_TAIL, _MOST_BEHIND_A_RELU = 0.8, 0.3  # the rest may be right by chance
_NUDGE = 1 + 3 / 64  # changes every value's last digits, in any format, and little else
_SAME_ERROR = 0.9  # a correlation. Rounding errors that start anew have about 0, and truncation 0.75


def scatter(trial: Trial, output: str, least: float = 0.0) -> float:
    """The share of elements that no choice of the channel's statistics could explain.

    Whatever the statistics, y is linear in x, and dx in x and dy. What is left was done to single elements.
    It counts where it is also `least` of the output's size.
    """
    case, got = trial.case, trial.got(output)
    allowance = trial.allowance(output) + least * np.abs(trial.exact(output)).max(1, keepdims=True)
    inputs = Inputs(trial)
    x, is_open = inputs.x, inputs.y > 0 if case.relu else np.ones(inputs.x.shape, bool)
    columns, used = [np.ones_like(x), x - x.mean(1, keepdims=True)], np.isfinite(got + allowance)
    # Where the values of a row have weights of their own, those are no part of the line.
    weight, bias = (1.0, 0.0) if case.grouping.spans_batch else (inputs.weight, inputs.bias)
    if output == "y":
        got, used = got - inputs.z - bias, used & is_open
        columns = [column * weight for column in columns]
    elif case.dy is not None:
        got = got - inputs.dsum
        columns.append(inputs.dy * is_open * weight)
    left_over = []
    for c in range(case.rows):
        basis = np.column_stack([column[c] / allowance[c] for column in columns])[used[c]]
        wanted = (got[c] / allowance[c])[used[c]]
        basis = basis / np.maximum(np.abs(basis).max(0, initial=0), 1e-300)
        left_over.append(
            np.abs(basis @ np.linalg.lstsq(basis, wanted, rcond=None)[0] - wanted) > _OFF_THE_LINE
        )
    return float(np.concatenate(left_over).sum() / max(sum(map(len, left_over)), 1))


def wrong_tail(trial: Trial, output: str) -> tuple[str, Array]:
    """Words for the end of an axis at which all the wrong elements lie, if they do; and those elements."""
    shape = trial.arrays[output].shape
    bad = ~(np.abs(trial.got(output) - trial.exact(output)) <= _FAR_OFF * trial.allowance(output))
    channel, position = np.indices(bad.shape)
    image = math.prod(shape[2:])
    sample, pixel = position // image, position % image
    unit = OPS[trial.case.op].unit
    axes: dict[str, Array] = {
        f"{unit}s": channel,
        "samples": sample,
        f"values of each {unit}": position,
        "values of each image": pixel,
        "values of each row": pixel % shape[-1],
        "elements": (sample * len(bad) + channel) * image + pixel,
        "elements in channels-last order": position * len(bad) + channel,
    }
    if not trial.case.grouping.spans_batch:
        axes = {
            f"{unit}s": channel,
            f"values of each {unit}": position,
            "elements": channel * bad.shape[1] + position,
        }
        axes = {"parameters": channel} if output in GRADIENT_SUMS else axes
    for name, index in axes.items():
        start = index[bad].min(initial=index.max() + 1)
        most = _MOST_BEHIND_A_RELU if trial.case.relu else _MOST_OF_A_TAIL
        if 0 < start <= index.max() and bad[index >= start].mean() > most:
            return f"the last {index.max() + 1 - start:,} of {index.max() + 1:,} {name}", bad
    return "", bad


def pattern_of(lab: Lab, symptom: Symptom) -> str:
    output, trial = symptom.output, lab.trial(symptom.recipe, symptom.output)
    if not trial or symptom.is_non_finite:
        return ""
    tail, _ = wrong_tail(trial, output)
    few = trial.around_worst(output)
    error, exact = few.got(output) - few.exact(output), few.exact(output)
    is_wrong = np.abs(error) > few.allowance(output)
    unit = lab.op.unit
    spread = f"every {unit} looked at" if is_wrong.any(1).all() else f"some {unit}s only"
    words = [f"It is wrong in {tail or spread}"]
    if output in ("y", "dx", "dz") and symptom.recipe.n > 4:
        whole = f"as though each {unit} had another scale or shift"
        words.append("in single elements" if scatter(few, output) else whole)
    growth = np.sign(error * exact)[is_wrong]
    if growth.size > 3 and abs(growth.mean()) == 1:
        words.append(f"and always too {'large' if growth[0] > 0 else 'small'} in size")
    return f"{', '.join(words)}."


def _nudged(case: Case) -> Case:
    """In eval the statistics are inputs too, and must move for their roundings to."""
    names = ["x", "dy"] if case.relu else ["x", "dy", "z", "dsum"]
    if not case.training:
        names += RUNNING_STATISTICS
    own = {name: tensor for name, tensor in case.tensors().items() if name in names}
    return case.with_tensors({name: encode(decode(t) * _NUDGE, format_of(t)) for name, t in own.items()})


def kind_of(lab: Lab, symptom: Symptom) -> Kind:
    """A logic bug's error moves little when the inputs do. A rounding error starts anew."""
    own, output = symptom.recipe, symptom.output
    is_mild = own.offset <= TYPICAL_OFFSET and max(abs(own.scale), abs(own.gradient_scale)) <= TYPICAL_SCALE
    if symptom.is_gross and is_mild and own.values != "constant":
        return "logic"
    recipe = lab.widened(own)
    first = lab.trial(recipe, output)
    second = lab.trial(recipe, output, _nudged(first.case)) if first else None
    if not first or not second:
        return "precision"
    a, b = (
        (t.got(output) - t.exact(output)).ravel()
        for t in (first.from_row(0, output), second.from_row(0, output))
    )
    return "logic" if a.size > 4 and a @ b > _SAME_ERROR * np.sqrt((a @ a) * (b @ b)) else "precision"
