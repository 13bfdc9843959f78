"""Failures that are no matter of accuracy: crashes, changed inputs and dependence on earlier calls."""

import re

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.proof import Experiment, Outcome, Proof, always
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom
from bnaudit.results.conditions import Condition
from bnaudit.results.measurement import FAULTS
from bnaudit.wording import gist

_VARIES = 1.5  # times: more than atomic additions change a large error between calls
_HISTORY_TITLE = "Its result depends on earlier calls"
_HISTORY_REMEDY = (
    "Clear each workspace before it is used, and key each cache by all that its value depends on."
)


def _by_more_values(lab: Lab, symptom: Symptom) -> Proof:
    """A running variance that is NaN on a usual batch too has another cause than n = 1."""
    more, output, fault = lab.on_plain_shapes(symptom.recipe)[-1], symptom.output, symptom.fault
    after, said = lab.measure(more), f"{output} {FAULTS[fault]}"
    if not after or output not in after.outputs or after.outputs[output].fault:
        title, remedy = f"{said}, and the cause is not known", f"Start with the code that updates {output}."
        return Proof(
            "unknown", f"With n = 1, {said}.", fault, stage="running_update", title=title, remedy=remedy
        )
    words = f"With n = 1, {said}; with n = {more.n} it is finite."
    in_training = (Condition("training", "=", 1),)
    return Proof("single_value", words, fault, stage="running_update", scope=(in_training,))


def _by_fault(lab: Lab, symptom: Symptom) -> Outcome:
    """A failure that is not a matter of accuracy is its own proof."""
    message, fault = symptom.measurement.message, symptom.fault
    if fault == "crashed":
        reason = symptom.measurement.reason[:200]
        # Sizes and addresses in a message vary with the input.
        mechanism, said = re.sub(r"[\d\W]+", " ", reason)[:40], gist(reason, 80)
        is_a_death = symptom.measurement.fatal and not symptom.measurement.digest
        title = said if is_a_death else f"The call fails with {said}"
        return Proof("crash", f"The call ends with: {reason}", mechanism, title=title)
    if fault in ("changed_input", "second_call"):
        words = f"{message[0].upper()}{message[1:].splitlines()[0]}."
        if fault == "second_call":
            return Proof("state_corruption", words, "history", title=_HISTORY_TITLE, remedy=_HISTORY_REMEDY)
        remedy = (
            "Use scratch memory of your own; or if this is meant, declare @bnaudit.kernel(overwrites=...)."
        )
        return Proof("state_corruption", words, fault, title="It changes its inputs", remedy=remedy)
    if fault == "changed_in_eval":
        title, remedy = "It updates the running statistics in eval mode", "Update them only in training."
        words = f"{symptom.output} changed in eval mode."
        return Proof("state_corruption", words, fault, stage="running_update", title=title, remedy=remedy)
    if fault == "single_value":
        return _by_more_values(lab, symptom)
    if fault:
        title = f"{symptom.output} has {FAULTS[fault]}"
        return Proof("output_format", f"{title}.", fault, title=title)
    if symptom.recipe.has_no_variance:
        more = lab.on_plain_shapes(symptom.recipe)[-1]
        if symptom.is_gone_in(lab.measure(more)):
            words = f"With n = 1, {symptom.describe()}; with n = {more.n} it is right."
            return Proof("single_value", words)
    return None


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


def _by_history(lab: Lab, symptom: Symptom) -> Outcome:
    """If results depend on earlier calls, no other experiment holds."""
    recipe, output = plain(symptom.recipe), symptom.output
    if recipe.elements > 4 * CHEAP or not (errors := _errors_by_history(lab, recipe, output)):
        return None
    if recipe.layout == "strided" and not _errors_by_history(lab, recipe.but(strides=Strides()), output):
        return None  # it reads out of bounds, which the experiment on strides shows
    words = (
        f"On one input, {output} is off by {errors[0]:.3g} or {errors[1]:.3g}, depending on earlier calls."
    )
    return Proof("state_corruption", words, "history", title=_HISTORY_TITLE, remedy=_HISTORY_REMEDY)


FAULT = Experiment(name="a fault of the call itself", run=_by_fault, goes_first=always)
HISTORY = Experiment(name="a dependence on earlier calls", run=_by_history, goes_first=always)
