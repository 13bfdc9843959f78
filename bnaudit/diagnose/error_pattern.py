"""What an error looks like, for an engineer who has no cause to go on."""

import math

import numpy as np

from bnaudit.bounds.wrong_values import what_they_are, which_way
from bnaudit.cases.case import Case
from bnaudit.cases.recipe import TYPICAL_OFFSET, TYPICAL_SCALE
from bnaudit.diagnose.causes import Kind
from bnaudit.diagnose.formulas.steps import Inputs
from bnaudit.diagnose.lab import Lab, Trial, as_rows
from bnaudit.diagnose.symptom import Symptom
from bnaudit.floats.arrays import Array, decode, encode, format_of, round_to, ulp
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import GRADIENT_SUMS, OUTPUTS, RUNNING_STATISTICS
from bnaudit.wording import abridged_list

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


def _which(trial: Trial, output: str, is_wrong: Array) -> str:
    if is_wrong.all():
        return "every element"
    if tail := wrong_tail(trial, output)[0]:
        return tail
    unit = OPS[trial.case.op].unit
    rows, places = (np.flatnonzero(is_wrong.any(axis)) for axis in (1, 0))
    is_mostly = is_wrong[np.ix_(rows, places)].mean() > _MOST_OF_A_TAIL  # so it is no matter of chance
    if is_mostly and len(rows) < len(is_wrong):
        noun = "element" if OUTPUTS[output].per_channel else unit
        indices = abridged_list([str(row) for row in rows])
        return f"{len(rows):,} of {len(is_wrong):,} {noun}s (at index {indices})"
    if is_mostly and len(places) < is_wrong.shape[1]:
        return f"position {abridged_list([str(place) for place in places])} of each {unit}"
    return f"{is_wrong.sum():,} of {is_wrong.size:,} elements"


def _how(trial: Trial, output: str, is_wrong: Array) -> str:
    unit, got = OPS[trial.case.op].unit, trial.got(output)
    inputs = {name: as_rows(tensor, trial.case) for name, tensor in trial.case.tensors().items()}
    rounding = ulp(got, format_of(trial.arrays[output]))
    if words := what_they_are(got, trial.exact(output), is_wrong, rounding, inputs, unit):
        return words
    if output in ("y", "dx") and trial.case.n > 4 and not scatter(trial.around_worst(output), output):
        return f"have a wrong scale or shift in each {unit}, as from a wrong sum or statistic"
    return which_way(got, trial.exact(output), is_wrong)


@np.errstate(all="ignore")
def pattern_of(trial: Trial, output: str) -> str:
    """Which elements are off, and how."""
    if OPS[trial.case.op].has_reference:
        words = trial.expected[output].pattern if output in trial.expected else ""
        return words and f"In {output}, {words[0].lower()}{words[1:]}"
    got, exact = trial.got(output), trial.exact(output)
    is_wrong = ~(np.abs(got - exact) <= trial.allowance(output))
    is_wrong &= got != round_to(exact, format_of(trial.arrays[output]))  # a rightful inf
    if not is_wrong.any():
        return ""
    which, how = _which(trial, output, is_wrong), _how(trial, output, is_wrong)
    return f"{output} is off in {which}.{how and f' Those values {how}.'}"


def _nudged(case: Case) -> Case:
    """In eval the statistics are inputs too, and must move for their roundings to."""
    names = ["x", "dy"] if case.relu else ["x", "dy", "z", "dsum"]
    if not case.training:
        names += RUNNING_STATISTICS
    own = {name: tensor for name, tensor in case.tensors().items() if name in names}
    return case.with_tensors({name: encode(decode(t) * _NUDGE, format_of(t)) for name, t in own.items()})


def _errors(trial: Trial, output: str) -> Array:
    if OPS[trial.case.op].has_reference:
        known = trial.expected.get(output)
        return (decode(trial.arrays[output]) - known.exact).ravel() if known else np.zeros(0)
    few = trial.from_row(0, output)
    return np.ravel(few.got(output) - few.exact(output))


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
    a, b = _errors(first, output), _errors(second, output)
    return (
        "logic" if a.size == b.size > 4 and a @ b > _SAME_ERROR * np.sqrt((a @ a) * (b @ b)) else "precision"
    )
