"""The order in which experiments are tried. The first that succeeds names the cause."""

from collections.abc import Callable, Sequence

import numpy as np

from bnaudit.diagnose import arithmetic, fits, precision, structure
from bnaudit.diagnose.causes import Explanation
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.simplify import simplified
from bnaudit.diagnose.symptom import Symptom
from bnaudit.recipe import PLAIN_SHAPE
from bnaudit.results import LIMIT

Experiment = Callable[[Lab, Symptom], Explanation | None]

# Faults that are slight on ordinary inputs, and that harsh ones blow up beyond recognition.
_AMPLIFIED = (
    "low_precision_accumulation",
    "low_precision_statistics",
    "one_pass_variance",
    "serial_summation",
    "output_rounding",
)
_MANY_CHANNELS, _FAR_OFFSETS = 256, (64, 256, 1024)
_FEW_VALUES, _AFFORDABLE = 32, 1 << 14


def _by_forward_pass(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Explain a gradient's error by that of y, since both are built on the same statistics."""
    if symptom.output not in ("dweight", "dx"):
        return None
    own = symptom.recipe
    # In 16 bits it takes many values for a slight error to move one across a rounding boundary.
    for recipe in (own, lab.widened(own.but(shape=PLAIN_SHAPE), 16)) if own.elements < 1000 else (own,):
        measurement = lab.measure(recipe)
        y = measurement and next((s for s in Symptom.all_in(measurement) if s.output == "y"), None)
        if y and not y.fault and y.capped_ratio >= symptom.capped_ratio / 16:
            found = _first(lab, y, _DIRECT)
            return found if found and found.cause != "output_rounding" else None
    return None


def _as_amplified(lab: Lab, symptom: Symptom, milder: Symptom, by: str) -> Explanation | None:
    found = _first(lab, milder, _DIRECT) if milder.recipe != symptom.recipe else None
    if not found or not (found.cause in _AMPLIFIED or milder.share > structure.GROSS_SHARE):
        return None
    return Explanation(found.cause, f"{found.evidence} {by}, {symptom.describe()}.")


def _by_milder_input(lab: Lab, symptom: Symptom) -> Explanation | None:
    found = _as_amplified(
        lab, symptom, simplified(lab, symptom, keep_size=False).symptom, "On harsher inputs"
    )
    is_beyond_rounding = symptom.share > structure.GROSS_SHARE
    return None if found and found.cause == "output_rounding" and is_beyond_rounding else found


def _by_longer_channel(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Explain an error on a short channel by what a longer one shows.

    On a few values any rounding looms large, and many formulas agree by chance.
    """
    own = symptom.recipe
    if not 1 < own.n < _FEW_VALUES or structure.on_small_integers(lab, symptom):
        return None
    # Among hundreds of short channels some are nearly constant by chance, far past the recipe's own offset.
    by_chance = [offset for offset in _FAR_OFFSETS if offset > own.offset and own.channels >= _MANY_CHANNELS]
    tried = (
        lab.widened(own.but(shape=PLAIN_SHAPE, offset=offset), 16) for offset in (own.offset, *by_chance)
    )
    longer = next(filter(None, (symptom.seen_in(lab.measure(recipe)) for recipe in tried)), None)
    if not longer or longer.error.fault != symptom.error.fault:
        return None
    return _as_amplified(lab, symptom, longer, f"At n = {own.n}")


_DIRECT: tuple[Experiment, ...] = (
    structure.by_history,
    fits.by_variant,
    fits.by_running_update,
    _by_forward_pass,
    arithmetic.by_cancellation,
    arithmetic.by_first_value,
    structure.by_eps,
    structure.by_influence,
    structure.by_strides,
    structure.by_unwritten_tail,
    structure.by_gradient,
    arithmetic.by_length,
    precision.by_precision,
)


def _first(lab: Lab, symptom: Symptom, experiments: Sequence[Experiment]) -> Explanation | None:
    with np.errstate(all="ignore"):  # a faulty kernel's outputs may be anything
        return next((found for experiment in experiments if (found := experiment(lab, symptom))), None)


def _affordable(lab: Lab, symptom: Symptom) -> Symptom:
    """The symptom on a shorter channel if that shows it, since experiments hold whole tensors in float64."""
    while symptom.recipe.n > _AFFORDABLE and (shorter := lab.shorter(symptom.recipe, 4)) != symptom.recipe:
        seen = symptom.seen_in(lab.measure(shorter))
        if not seen or seen.capped_ratio < 4 * LIMIT:
            break
        symptom = seen
    return symptom


def explain(lab: Lab, symptom: Symptom) -> Explanation:
    symptom = symptom if symptom.fault else _affordable(lab, symptom)
    by_range = precision.by_overflowing_sum, precision.by_magnitude
    found = _first(
        lab,
        symptom,
        (structure.by_call, structure.by_fault, _by_longer_channel, *_DIRECT, _by_milder_input, *by_range),
    )
    if found is None:
        return Explanation("unknown", f"{symptom.describe()}, and none of the experiments explains it.")
    return found
