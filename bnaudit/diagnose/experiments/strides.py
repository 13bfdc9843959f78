"""Proof by giving the same values other strides."""

import numpy as np

from bnaudit.cases.recipe import DENSE_LAYOUTS, SHARING_STRIDES
from bnaudit.diagnose.error_pattern import scatter
from bnaudit.diagnose.experiments.call_options import is_fixed_in, on_fresh_plain_values
from bnaudit.diagnose.experiments.moved_values import leak, shows_in_few_channels
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import CLEAR, REMOVED, Symptom
from bnaudit.floats.arrays import same_bits
from bnaudit.norms.outputs import RUNNING_STATISTICS, is_gradient

_VECTORS = {"running": "the running statistics", "parameters": "the weight and bias"}
_MISPLACED = 0.3  # of the elements. Rounding puts few off the line through the rest, and misreading most


def _by_lost_update(lab: Lab, symptom: Symptom) -> Outcome:
    """Strided running statistics come back untouched, while contiguous ones are updated."""
    own, output = symptom.recipe, symptom.output
    fresh = plain(own).but(seed=own.seed + 1, offset=2)
    for running, is_lost in ((own.strides.running, True), ("contiguous", False)):
        trial = lab.trial(fresh.but(strides=own.strides.but(running=running)), output)
        if not trial or same_bits(trial.arrays[output], getattr(trial.case, output)) != is_lost:
            return None
    return Proof(
        "stride_handling",
        f"On a fresh input a strided {output} keeps its very bits, and a contiguous one is updated.",
        "lost update",
        stage="running_update",
        title="It never writes back running statistics that are not contiguous",
        remedy="Where the kernel updates a contiguous copy, copy that back into the caller's tensor.",
    )


def _misreading(lab: Lab, symptom: Symptom) -> str:
    """The sign that the wrong elements are read, and not just that this layout has other code."""
    full_size = "dx" if is_gradient(symptom.output) else "y"
    trial = lab.trial(symptom.recipe, full_size)
    is_wrong = trial and trial.measurement.outputs[full_size].verdict == "wrong"
    # Another channel's weight or bias is a slip in the channel's index, whatever the layout.
    if (source := leak(lab, symptom)) in ("x", "dy") and (is_wrong or shows_in_few_channels(lab, symptom)):
        return f"one channel moves with {source} in the others"
    if trial and is_wrong:
        worst = trial.around_worst(full_size, 1)
        if (
            not np.isfinite(worst.got(full_size)).all()
            or scatter(worst, full_size, Symptom(trial.measurement, full_size).share / REMOVED) > _MISPLACED
        ):
            return f"{full_size} is built from the wrong elements"
    return next((f"it reads memory outside {n}" for n in ("x", "dy") if _reads_gaps(lab, symptom, n)), "")


def _reads_gaps(lab: Lab, symptom: Symptom, name: str) -> bool:
    """No arithmetic on a tensor of zeros is far off, so an error that is left comes from between them."""
    recipe, output = symptom.recipe, symptom.output
    if recipe.strides.of(name) in DENSE_LAYOUTS:
        return False
    values = lab.values(recipe)
    zeros = values.with_tensors({name: np.zeros_like(getattr(values, name))})

    own = lab.trial(recipe, output, zeros)
    seen = own and symptom.seen_in(own.measurement)
    if not (seen and not seen.is_non_finite and seen.capped_ratio > CLEAR):
        return False
    dense = lab.trial(recipe.but(strides=recipe.strides.but(**{name: "contiguous"})), output, zeros)
    return dense is not None and not symptom.seen_in(dense.measurement)


def fixing_layout(lab: Lab, symptom: Symptom) -> str:
    strides = symptom.recipe.strides
    for name in DENSE_LAYOUTS:
        dense = symptom.recipe.but(strides=strides.but(x=name, dy=name, z=name))
        if dense != symptom.recipe and is_fixed_in(symptom, lab, dense):
            return name
    return ""


def _fixing_vectors(lab: Lab, *symptoms: Symptom) -> str:
    """Which vectors fix these symptoms when they are made contiguous."""
    strides = symptoms[0].recipe.strides
    for which in (which for which in _VECTORS if getattr(strides, which) != "contiguous"):
        dense = strides.but(**{which: "contiguous"})
        if all(is_fixed_in(s, lab, s.recipe.but(strides=dense)) for s in symptoms):
            return which
    return ""


def _is_still_fixed(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """A known misreading needs no second sign: it is enough that the same change fixes a large error."""
    if not (fresh := on_fresh_plain_values(lab, symptom)):
        return None
    if which := _fixing_vectors(lab, fresh):
        return _of_vectors(which, symptom) if which == known.mechanism else None
    layout = fixing_layout(lab, fresh) if _pass_of(symptom) == known.mechanism else ""
    return of_tensors(symptom, layout, "") if layout else None


def _pass_of(symptom: Symptom) -> str:
    return "backward" if is_gradient(symptom.output) else "forward"


def _of_vectors(which: str, symptom: Symptom) -> Proof:
    name = _VECTORS[which]
    return Proof(
        "stride_handling",
        f"With {name} made contiguous, {symptom.output} comes out right on the same values.",
        which,
        title=f"It misreads {name} when they are not contiguous",
        remedy=f"Index {name} by their own stride, or make them contiguous first.",
    )


def of_tensors(symptom: Symptom, layout: str, sign: str) -> Proof:
    mechanism, tensors = _pass_of(symptom), "x or dy" if is_gradient(symptom.output) else "x"
    words = f"With x and dy made {layout.replace('_', '-')}, {symptom.output} comes out right on fresh values"
    return Proof(
        "stride_handling",
        f"{words}{sign and f'; without that, {sign}'}.",
        mechanism,
        title=f"The {mechanism} pass reads {tensors} with the wrong strides",
    )


def _by_vector_strides(lab: Lab, symptom: Symptom) -> Outcome:
    strides = symptom.recipe.strides
    is_odd = any(getattr(strides, which) != "contiguous" for which in _VECTORS)
    fresh = on_fresh_plain_values(lab, symptom) if is_odd else None
    which = _fixing_vectors(lab, symptom, fresh) if fresh else ""
    return _of_vectors(which, symptom) if which else None


def _by_strides(lab: Lab, symptom: Symptom) -> Outcome:
    strides = symptom.recipe.strides
    if not (fresh := on_fresh_plain_values(lab, symptom)):
        return None
    if layout := fixing_layout(lab, fresh):
        is_shared = any(getattr(strides, name) in SHARING_STRIDES for name in ("x", "dy"))
        if sign := _misreading(lab, fresh) or ("a stride of 0 is not followed" if is_shared else ""):
            return of_tensors(symptom, layout, sign)
    return REFUTED


def _updates_strided_statistics(lab: Lab, symptom: Symptom) -> bool:
    own = symptom.recipe
    return symptom.output in RUNNING_STATISTICS and own.strides.running != "contiguous" and own.training


LOST_UPDATE = Experiment(name="a lost update", applies=_updates_strided_statistics, run=_by_lost_update)
VECTOR_STRIDES = Experiment(
    name="a vector read by the wrong stride", run=_by_vector_strides, confirm=_is_still_fixed
)
TENSOR_STRIDES = Experiment(name="a tensor read in the wrong order", run=_by_strides, confirm=_is_still_fixed)
