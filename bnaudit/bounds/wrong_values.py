"""Which of a result's elements are wrong, and what they hold instead, in words."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from bnaudit.floats.arrays import Array
from bnaudit.wording import abridged_list, digits, joined

_FEWEST_TO_FIT = 3  # wrong values, or any guess with a number in it would fit
_NEAR = 2.0**-18  # a relative difference that a sound fp32 kernel may have
_SPARSE = 4  # times their spacing: values that lie closer than this, on average, are found by chance
_BY_CHANCE = 1e-4
_OF_KINDS = {
    "truncated": "are all one step off the same way, as when a value is truncated",
    "unsaturated": "should all be at an end of the range, as when a value is not saturated",
}


def _guesses(
    got: Array, exact: Array, is_wrong: Array, rounding: Array, inputs: Mapping[str, Array], unit: str
) -> Iterator[tuple[str, Array | float]]:
    wrong, right = got[is_wrong], exact[is_wrong]
    yield "are 0", 0.0
    for name, rows in inputs.items():
        if rows.shape == exact.shape:
            yield f"are the values that {name} had before the call", rows
    if wrong.size < _FEWEST_TO_FIT:
        return
    if np.ptp(right):
        yield f"are all {wrong[0]:.4g}", wrong[0]
    factor, shift = wrong @ right / (right @ right), (wrong - right).mean()
    yield f"are {factor:.2g} times the right values", float(f"{factor:.2g}") * exact
    yield f"are {digits(factor, 1.0)} times the right values", factor * exact
    yield f"are the right values plus {shift:.4g}", exact + shift
    for axis, noun in enumerate((unit, "element")):
        yield f"are the right values of the previous {noun}", np.roll(exact, 1, axis)
        yield f"are the right values of the next {noun}", np.roll(exact, -1, axis)
    yield f"are the right values of the first {unit}", exact[:1]
    ordered = np.sort(exact, axis=None)
    if np.ptp(exact) > _SPARSE * rounding[is_wrong].mean() * exact.size:
        places = np.searchsorted((ordered[1:] + ordered[:-1]) / 2, got)
        yield "are the right values of other elements", ordered[places]


def what_they_are(
    got: Array, exact: Array, is_wrong: Array, rounding: Array, inputs: Mapping[str, Array], unit: str
) -> str:
    """Words that follow "they"; or nothing, if no guess fits. Each array has a row for each `unit`."""
    if not np.isfinite(got[is_wrong]).all():
        return "are NaN or inf" if not np.isfinite(got[is_wrong]).any() else "include NaN or inf"
    tolerance = np.minimum(rounding + _NEAR * np.abs(exact).max(1, keepdims=True), np.abs(got - exact) / 4)
    guesses = _guesses(got, exact, is_wrong, rounding, inputs, unit)
    return next((words for words, guess in guesses if (np.abs(got - guess) <= tolerance)[is_wrong].all()), "")


def which_way(got: Array, exact: Array, is_wrong: Array) -> str:
    growth = np.sign((got - exact) * exact)[is_wrong]
    if growth.size > _FEWEST_TO_FIT and abs(growth.mean()) == 1:
        return f"are all too {'far from' if growth[0] > 0 else 'near'} 0"
    return ""


def _along_axes(is_wrong: Array) -> Iterator[tuple[str, bool]]:
    """Where they lie along each axis, if that is no matter of chance; and whether that is at its end."""
    count = int(is_wrong.sum())
    for axis, size in enumerate(is_wrong.shape):
        hit = np.flatnonzero(is_wrong.any(tuple(other for other in range(is_wrong.ndim) if other != axis)))
        if (((size - hit[0]) / size) ** count < _BY_CHANCE) and 2 * len(hit) > size - hit[0]:
            yield f"in the last {size - hit[0]:,} of {size:,} places along axis {axis}", True
        elif 2 * len(hit) <= size and len(hit) * math.log(size) + count * math.log(
            len(hit) / size
        ) < math.log(_BY_CHANCE):
            yield f"at index {abridged_list([str(at) for at in hit])} of axis {axis}", False


def _has_own_factors(got: Array, exact: Array, allowance: Array) -> bool:
    """Whether each row is the right one times some factor."""
    weights = np.nan_to_num(allowance**-2.0)
    factors = (got * exact * weights).sum(1, keepdims=True) / (exact * exact * weights).sum(1, keepdims=True)
    return bool(got.shape[1] > 4 and not (np.abs(got - factors * exact) > 2 * allowance).any())


def is_unwritten(wrong: Array, before: Iterable[Array]) -> bool:
    """Whether the wrong values are all one, are not finite, or are those that some tensor had `before`."""
    is_copy = any(np.array_equal(values, wrong) for values in before)
    return bool(
        is_copy or not np.isfinite(wrong).all() or not wrong.any() or (wrong.size > 1 and not np.ptp(wrong))
    )


def _kind(got: Array, exact: Array, ulps: Array, allowance: Array, ends: Array) -> str:
    """Of the wrong values. `ends` are the least and the largest right one, if it is quantised."""
    if np.isin(exact, ends).all() and not (np.abs(got - exact) <= ulps).all():
        return "unsaturated"
    directions = np.sign(got - exact), np.sign((got - exact) * exact)[exact != 0]
    is_one_way = any(len(each) > 2 * _FEWEST_TO_FIT and abs(each.mean()) == 1 for each in directions)
    return (
        "truncated"
        if is_one_way and (np.abs(got - exact) <= ulps + (0 if len(ends) else allowance / 2)).all()
        else ""
    )


@np.errstate(all="ignore")
def pattern_in_tensor(
    got: Array,
    exact: Array,
    allowance: Array,
    ulps: Array,
    inputs: Mapping[str, Array],
    *,
    is_quantised: bool,
) -> tuple[str, str]:
    """Words for a float64 result of any shape, and a kind: unwritten, truncated, unsaturated or none."""
    is_wrong = ~(np.abs(got - exact) <= allowance) & np.isfinite(exact) & np.isfinite(allowance)
    if not is_wrong.any() or is_wrong.size == 1:
        return "", ""
    places = dict(_along_axes(is_wrong))
    which = f"{is_wrong.sum():,} of {is_wrong.size:,} elements {'is' if is_wrong.sum() == 1 else 'are'} off"
    which = (
        "Every element is off"
        if is_wrong.all()
        else which + (f", all {joined(list(places))}" if places else "")
    )
    ends = np.array([exact.min(), exact.max()] if is_quantised else [])
    kind = _kind(got[is_wrong], exact[is_wrong], ulps[is_wrong], allowance[is_wrong], ends)
    if any(places.values()) and is_unwritten(got[is_wrong], (t[is_wrong] for t in inputs.values())):
        kind = "unwritten"
    width = got.shape[-1] if got.ndim > 1 else 1
    got, exact, allowance, ulps, is_wrong = (
        a.reshape(-1, width) for a in (got, exact, allowance, ulps, is_wrong)
    )
    rows = {name: tensor.reshape(-1, width) for name, tensor in inputs.items()}
    how = _OF_KINDS.get(kind) or what_they_are(
        got, exact, is_wrong, ulps, rows, "row" if width > 1 else "element"
    )
    if not how and (np.abs(got - exact) <= ulps + allowance)[is_wrong].all():
        how = "are off by about one step of their format"
    if not how and _has_own_factors(got, exact, allowance):
        how = "are the right values times a factor for each row, as from a wrong statistic"
    how = how or which_way(got, exact, is_wrong)
    return f"{which}.{how and f' Those values {how}.'}", kind
