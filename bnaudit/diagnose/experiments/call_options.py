"""Proof by a plainer call on the same values: no storage offset, every gradient wanted, or other threads."""

from functools import partial

from bnaudit.cases.recipe import PLAIN_CALL, Recipe
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Experiment, Outcome, Proof, always
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import REMOVED, Symptom, capped_ratio

_CALL_CAUSES = {
    "storage": ("storage_offset", "at the start of their storage"),
    "frozen": ("partial_request", "with every gradient wanted"),
    "autograd": ("partial_request", "with autograd on"),
    "threads": ("thread_dependence", "on the run's own thread count"),
}
_FEW_VALUES = 8


def is_fixed_in(symptom: Symptom, lab: Lab, changed: Recipe) -> bool:
    if changed.strides.sharing == symptom.recipe.strides.sharing:
        after = lab.measure(changed)
    else:  # a stride of 0 also makes values equal, and the failure may need just that
        trial = lab.trial(changed, symptom.output, lab.values(symptom.recipe))
        after = trial.measurement if trial else None
    # Another order of summation moves a ratio a little, and may move it across the limit.
    left = capped_ratio(after.outputs.get(symptom.output)) if after else 0
    return symptom.is_gone_in(after) and left <= symptom.capped_ratio / REMOVED


def on_fresh_plain_values(lab: Lab, symptom: Symptom) -> Symptom | None:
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
    if not odd or not (fresh := on_fresh_plain_values(lab, symptom)):
        return None
    for axis in odd:
        if all(is_fixed_in(s, lab, s.recipe.but(**{axis: PLAIN_CALL[axis]})) for s in (symptom, fresh)):
            cause, fixed = _CALL_CAUSES[axis]
            words = f"Here and on a fresh input {symptom.output} is far off; {fixed}, it comes out right."
            return Proof(cause, words, axis)
    return None


PLAIN_CALL_FIXES = Experiment(
    name="a storage offset, or a request for only some gradients",
    run=partial(_by_call, ("storage", "frozen", "autograd")),
    goes_first=always,
)
THREADS = Experiment(name="a dependence on the thread count", run=partial(_by_call, ("threads",)))
