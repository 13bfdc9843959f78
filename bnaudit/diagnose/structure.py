"""Proof by a change to the call: its state, its offsets, its request or its strides."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from bnaudit.arrays import same_bits
from bnaudit.diagnose.causes import Outcome, Proof, RuledOut, proved
from bnaudit.diagnose.influence import leak, shows_in_few_channels
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.pattern import scatter
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import CLEAR, REMOVED, Symptom, capped_ratio
from bnaudit.outputs import BACKWARD, RUNNING_STATISTICS
from bnaudit.recipe import DENSE_LAYOUTS, PLAIN_CALL, SHARING_STRIDES, Recipe, Strides
from bnaudit.results.measurement import FAULTS
from bnaudit.wording import gist

_CALL_CAUSES = {
    "storage": ("storage_offset", "at the start of their storage"),
    "frozen": ("partial_request", "with every gradient wanted"),
    "autograd": ("partial_request", "with autograd on"),
    "threads": ("thread_dependence", "on the run's own thread count"),
}
_VECTORS = {"running": "the running statistics", "parameters": "the weight and bias"}
_MISPLACED = 0.3  # of the elements. Rounding puts few off the line through the rest, and misreading most
_FEW_VALUES = 8
_VARIES = 1.5  # times: more than atomic additions change a large error between calls


def by_fault(lab: Lab, symptom: Symptom) -> Outcome:
    """A failure that is not a matter of accuracy is its own proof."""
    message, fault = symptom.measurement.message, symptom.fault
    if fault == "crashed":
        reason = symptom.measurement.reason[:200]
        # Sizes and addresses in a message vary with the input.
        return proved(
            by_fault,
            "crash",
            f"The call ends with: {reason}",
            re.sub(r"[\d\W]+", " ", reason)[:40],
            title=gist(reason, 80)
            if reason.startswith("The ")
            else f"The call fails with {gist(reason, 80)}",
            quotes=True,
        )
    if fault in ("changed_input", "second_call"):
        words = f"{message[0].upper()}{message[1:].splitlines()[0]}."
        if fault == "second_call":
            return proved(by_fault, "state_corruption", words, "history", quotes=True, **_OF_HISTORY)
        remedy = (
            "Use scratch memory of your own; or if this is meant, declare @bnaudit.kernel(overwrites=...)."
        )
        return proved(
            by_fault, "state_corruption", words, fault, title="It changes its inputs", remedy=remedy
        )
    if fault == "changed_in_eval":
        title, remedy = "It updates the running statistics in eval mode", "Update them only in training."
        words = f"{symptom.output} changed in eval mode."
        return proved(
            by_fault, "state_corruption", words, fault, stage="running_update", title=title, remedy=remedy
        )
    if fault:
        title = f"{symptom.output} has {FAULTS[fault]}"
        return proved(by_fault, "output_format", f"{title}.", fault, title=title)
    if symptom.recipe.has_no_variance:
        more = lab.on_plain_shapes(symptom.recipe)[-1]
        if symptom.is_gone_in(lab.measure(more)):
            words = f"With n = 1, {symptom.describe()}; with n = {more.n} it is right."
            return proved(by_fault, "single_value", words)
    return None


_OF_HISTORY = {
    "title": "Its result depends on earlier calls",
    "remedy": "Clear each workspace before it is used, and key each cache by all that its value depends on.",
}


def _errors_by_history(lab: Lab, recipe: Recipe, output: str) -> tuple[float, float] | None:
    """The errors on one input after two different calls, if they are far apart."""
    other_shape = next((r for r in lab.on_plain_shapes(recipe) if r.shape != recipe.shape), recipe)
    other_values = recipe.but(seed=recipe.seed + 1, offset=4, scale=recipe.scale + 1)
    answers = [seen.measurement for seen in lab.observe([other_shape, recipe, other_values, recipe])]
    errors = [m.outputs[output] for m in answers[1::2] if output in m.outputs]
    if len(errors) < 2 or not any(e.verdict == "wrong" for e in errors):
        return None
    low, high = sorted(e.max_abs for e in errors)
    return (low, high) if high > _VARIES * low else None


def by_history(lab: Lab, symptom: Symptom) -> Outcome:
    """If results depend on earlier calls, no other experiment holds."""
    recipe, output = plain(symptom.recipe), symptom.output
    if recipe.elements > 4 * CHEAP or not (errors := _errors_by_history(lab, recipe, output)):
        return None
    if recipe.layout == "strided" and not _errors_by_history(lab, recipe.but(strides=Strides()), output):
        return None  # it reads stray memory, which `by_strides` shows
    words = (
        f"On one input, {output} is off by {errors[0]:.3g} or {errors[1]:.3g}, depending on earlier calls."
    )
    return proved(by_history, "state_corruption", words, "history", **_OF_HISTORY)


def _is_mended(symptom: Symptom, lab: Lab, changed: Recipe) -> bool:
    if changed.strides.sharing == symptom.recipe.strides.sharing:
        after = lab.measure(changed)
    else:  # a stride of 0 also makes values equal, and the failure may need just that
        trial = lab.trial(changed, symptom.output, lab.values(symptom.recipe))
        after = trial.measurement if trial else None
    # Another order of summation moves a ratio a little, and may move it across the limit.
    left = capped_ratio(after.outputs.get(symptom.output)) if after else 0
    return symptom.is_gone_in(after) and left <= symptom.capped_ratio / REMOVED


def _on_fresh_plain_values(lab: Lab, symptom: Symptom) -> Symptom | None:
    """The symptom where rounding cannot pass for a mix-up, if it is still more than rounding could cause."""
    fresh = plain(symptom.recipe).but(seed=symptom.recipe.seed + 1, momentum=symptom.recipe.momentum)
    if fresh.n < _FEW_VALUES and fresh.training:  # so few may be nearly equal, where any rounding is gross
        fresh = fresh.but(values="integers", gradient="integers")
    for recipe in (fresh, fresh.but(running="matching", weights="normal", offset=2)):
        if (seen := symptom.seen_in(lab.measure(recipe))) and seen.is_gross:
            return seen
    return None


def _by_call(axes: tuple[str, ...], lab: Lab, symptom: Symptom) -> Outcome:
    """The same values come out right in a plain call, on this input and on a fresh one."""
    odd = [axis for axis in axes if axis in symptom.recipe.call_axes]
    if not odd or not (fresh := _on_fresh_plain_values(lab, symptom)):
        return None
    for axis in odd:
        if all(_is_mended(s, lab, s.recipe.but(**{axis: PLAIN_CALL[axis]})) for s in (symptom, fresh)):
            cause, fixed = _CALL_CAUSES[axis]
            words = f"Here and on a fresh input {symptom.output} is far off; {fixed}, it comes out right."
            return proved(partial(_by_call, axes), cause, words, axis)
    return None


by_call = partial(_by_call, ("storage", "frozen", "autograd"))
by_threads = partial(_by_call, ("threads",))


def by_lost_update(lab: Lab, symptom: Symptom) -> Outcome:
    """Strided running statistics come back untouched, while contiguous ones are updated."""
    own, output = symptom.recipe, symptom.output
    if output not in RUNNING_STATISTICS or own.strides.running == "contiguous" or not own.training:
        return None
    fresh = plain(own).but(seed=own.seed + 1, offset=2)
    for running, is_lost in ((own.strides.running, True), ("contiguous", False)):
        trial = lab.trial(fresh.but(strides=replace(own.strides, running=running)), output)
        if not trial or same_bits(trial.arrays[output], getattr(trial.case, output)) != is_lost:
            return None
    return proved(
        by_lost_update,
        "stride_handling",
        f"On a fresh input a strided {output} keeps its very bits, and a contiguous one is updated.",
        "lost update",
        stage="running_update",
        title="It never writes back running statistics that are not contiguous",
        remedy="Where the kernel updates a contiguous copy, copy that back into the caller's tensor.",
    )


def _misreading(lab: Lab, symptom: Symptom) -> str:
    """The sign that the wrong elements are read, and not just that this layout has other code."""
    full_size = "dx" if symptom.output in BACKWARD else "y"
    trial = lab.trial(symptom.recipe, full_size)
    is_wrong = trial and trial.measurement.outputs[full_size].verdict == "wrong"
    # Another channel's weight or bias is a slip in the channel's index, whatever the layout.
    if (source := leak(lab, symptom)) in ("x", "dy") and (is_wrong or shows_in_few_channels(lab, symptom)):
        return f"one channel moves with {source} in the others"
    if trial and is_wrong:
        worst = trial.around_worst(full_size, 1)
        if (
            not np.isfinite(worst.got(full_size)).all()
            or scatter(worst, full_size, symptom.share / REMOVED) > _MISPLACED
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
    dense = lab.trial(recipe.but(strides=replace(recipe.strides, **{name: "contiguous"})), output, zeros)
    return dense is not None and not symptom.seen_in(dense.measurement)


def _mending_layout(lab: Lab, symptom: Symptom) -> str:
    strides = symptom.recipe.strides
    for name in DENSE_LAYOUTS:
        dense = symptom.recipe.but(strides=replace(strides, x=name, dy=name, z=name))
        if dense != symptom.recipe and _is_mended(symptom, lab, dense):
            return name
    return ""


def _mending_vectors(lab: Lab, *symptoms: Symptom) -> str:
    """Which vectors mend these symptoms when they are made contiguous."""
    strides = symptoms[0].recipe.strides
    for which in (which for which in _VECTORS if getattr(strides, which) != "contiguous"):
        dense = replace(strides, **{which: "contiguous"})
        if all(_is_mended(s, lab, s.recipe.but(strides=dense)) for s in symptoms):
            return which
    return ""


def _still_mended(mechanism: str, lab: Lab, symptom: Symptom) -> Proof | None:
    """A known misreading needs no second sign: it is enough that the same change mends a large error."""
    if not (fresh := _on_fresh_plain_values(lab, symptom)):
        return None
    if which := _mending_vectors(lab, fresh):
        return _of_vectors(which, symptom) if which == mechanism else None
    layout = _mending_layout(lab, fresh) if _pass_of(symptom) == mechanism else ""
    return _of_tensors(symptom, layout, "") if layout else None


def _pass_of(symptom: Symptom) -> str:
    return "backward" if symptom.output in BACKWARD else "forward"


def _of_vectors(which: str, symptom: Symptom) -> Proof:
    name = _VECTORS[which]
    return Proof(
        "stride_handling",
        f"With {name} made contiguous, {symptom.output} comes out right on the same values.",
        partial(_still_mended, which),
        which,
        title=f"It reads {name} as though they were contiguous",
        remedy=f"Index {name} by their own stride, or make them contiguous first.",
    )


def _of_tensors(symptom: Symptom, layout: str, sign: str) -> Proof:
    mechanism = _pass_of(symptom)
    words = f"With x and dy made {layout.replace('_', '-')}, {symptom.output} comes out right on fresh values"
    return Proof(
        "stride_handling",
        f"{words}{sign and f'; without that, {sign}'}.",
        partial(_still_mended, mechanism),
        mechanism,
        title=f"The {mechanism} pass reads a tensor in the wrong memory order",
    )


def by_vector_strides(lab: Lab, symptom: Symptom) -> Outcome:
    strides = symptom.recipe.strides
    is_odd = any(getattr(strides, which) != "contiguous" for which in _VECTORS)
    fresh = _on_fresh_plain_values(lab, symptom) if is_odd else None
    which = _mending_vectors(lab, symptom, fresh) if fresh else ""
    return _of_vectors(which, symptom) if which else None


def by_strides(lab: Lab, symptom: Symptom) -> Outcome:
    strides = symptom.recipe.strides
    if not (fresh := _on_fresh_plain_values(lab, symptom)):
        return None
    if layout := _mending_layout(lab, fresh):
        is_shared = any(getattr(strides, name) in SHARING_STRIDES for name in ("x", "dy"))
        if sign := _misreading(lab, fresh) or ("a stride of 0 is not followed" if is_shared else ""):
            return _of_tensors(symptom, layout, sign)
    return RuledOut("a tensor read in the wrong order")
