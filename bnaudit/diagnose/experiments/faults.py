"""Failures that are no matter of accuracy: crashes, changed inputs and dependence on earlier calls."""

import re
from dataclasses import replace
from itertools import cycle

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.diagnose.experiments.call_options import DEPENDS_ON_HISTORY
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.proof import Experiment, Outcome, Proof, always
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom
from bnaudit.results.conditions import Condition
from bnaudit.results.measurement import FAULTS
from bnaudit.wording import gist

_VARIES = 1.5  # times: more than atomic additions change a large error between calls
_NEW_WIDTHS = cycle(range(131, 255, 2))  # no case of the grid has these, so nothing is cached for them yet
# Each is the difference between two calls, which thus is the experiment. The evidence follows the output.
_OF_FOLLOW_UPS = {
    "spread": Proof("non_finite_handling", "is right until another {unit} gets a NaN or inf.", "spread"),
    "vanished": Proof(
        "non_finite_handling",
        "is finite throughout a {unit} whose input has NaN or inf.",
        "vanished",
        title="It hides a NaN or inf, so that loss scaling cannot see an overflow",
        remedy="Let NaN and inf pass. Look for a clamp, a saturating cast, or a max() that drops NaN.",
    ),
    "empty_batch": Proof("empty_batch", "is right with samples, and wrong with none."),
}
_OF_WHOLE_CALLS = {
    "second_call": DEPENDS_ON_HISTORY,
    "changed_input": Proof(
        "state_corruption",
        "",
        "changed_input",
        title="It changes its inputs",
        remedy="Use scratch memory of your own; or if it is meant, declare @bnaudit.kernel(overwrites=...).",
    ),
    "overrun": Proof(
        "out_of_bounds",
        "",
        "write",
        title="It writes outside a tensor",
        remedy="Mask the stores of the last, partial block, and follow each tensor's strides.",
    ),
    "other_bits": Proof(
        "nondeterminism",
        "",
        title="Identical calls give different bits, though it is declared deterministic",
        remedy="Add partial sums in a fixed order, and not with atomics.",
    ),
    "batch_dependence": Proof("batch_dependence", ""),
}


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
    if fault in _OF_WHOLE_CALLS:
        return replace(_OF_WHOLE_CALLS[fault], evidence=f"{message[0].upper()}{message[1:].splitlines()[0]}.")
    if proof := _OF_FOLLOW_UPS.get(fault):
        return replace(proof, evidence=f"{symptom.output} {proof.evidence.format(unit=lab.op.unit)}")
    if fault == "changed_in_eval":
        title, remedy = "It updates the running statistics in eval mode", "Update them only in training."
        words = f"{symptom.output} changed in eval mode."
        return Proof("state_corruption", words, fault, stage="running_update", title=title, remedy=remedy)
    if fault == "single_value":
        return _by_more_values(lab, symptom)
    if fault == "missing":
        title, remedy = f"It gives no {symptom.output}", f"Compute {symptom.output} for these calls too."
        return Proof("output_format", f"{title}.", fault, title=title, remedy=remedy)
    if fault:
        title = f"{symptom.output} has {FAULTS[fault]}"
        return Proof("output_format", f"{title}.", fault, title=title)
    if symptom.recipe.has_no_variance and not lab.op.has_reference:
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


def _is_right_only_at_first(lab: Lab, recipe: Recipe, output: str) -> bool:
    """On each new width, whichever of two inputs comes first is right, and the other is wrong."""
    small = lab.on_plain_shapes(recipe)[-1]
    for seeds in ((1, 2), (2, 1), (1, 2)):
        shape = list(small.shape)
        shape[lab.op.axis] = next(_NEW_WIDTHS)
        pair = [small.but(shape=tuple(shape), seed=seed) for seed in seeds]
        calls = lab.observe(pair) if lab.can_run(pair[0]) and lab.is_quick(pair[0]) else []
        errors = (seen.measurement.outputs.get(output) for seen in calls)
        if [error and error.verdict for error in errors] != ["sound", "wrong"]:
            return False
    return True


def _by_history(lab: Lab, symptom: Symptom) -> Outcome:
    """If results depend on earlier calls, no other experiment holds."""
    recipe, output = plain(symptom.recipe), symptom.output
    kind = "first call", recipe.dtype, recipe.params, recipe.layout, recipe.training, recipe.absent, output
    if symptom.is_wrong and lab.once(kind, lambda: _is_right_only_at_first(lab, recipe, output)):
        words = f"On three new widths, {output} is right in the first call, and wrong on the next input."
        return replace(DEPENDS_ON_HISTORY, evidence=words)
    if recipe.elements > 4 * CHEAP or not (errors := _errors_by_history(lab, recipe, output)):
        return None
    if recipe.layout == "strided" and not _errors_by_history(lab, recipe.but(strides=Strides()), output):
        return None  # it reads out of bounds, which the experiment on strides shows
    words = (
        f"On one input, {output} is off by {errors[0]:.3g} or {errors[1]:.3g}, depending on earlier calls."
    )
    return replace(DEPENDS_ON_HISTORY, evidence=words)


FAULT = Experiment(name="a fault of the call itself", run=_by_fault, goes_first=always)
HISTORY = Experiment(name="a dependence on earlier calls", run=_by_history, goes_first=always)
