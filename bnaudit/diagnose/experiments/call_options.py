"""Proof by a plainer call on the same values, such as one with no storage offset, or no call before it."""

from dataclasses import replace
from functools import partial

import numpy as np

from bnaudit.cases.calls import OVERLAPPING_CALLS
from bnaudit.cases.recipe import PLAIN_CALL, Recipe
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Experiment, Outcome, Proof, always
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import REMOVED, Symptom, capped_ratio

DEPENDS_ON_HISTORY = Proof(
    "state_corruption",
    "with no call before it",
    "history",
    title="Its result depends on earlier calls",
    remedy="Clear each workspace before it is used, and key each cache by all that its value depends on.",
    takes_any_form=True,
)
_OVERLAP = Proof(
    "state_corruption",
    "with no other call in between",
    "overlap",
    title="Two forward calls overwrite each other's results before the backward pass",
    remedy="Give each call its own outputs and saved tensors, and keep those on its ctx, not on the layer.",
    takes_any_form=True,
)
# The evidence says how the call was made plainer.
_PROOFS = {
    "storage": Proof("storage_offset", "at the start of their storage", "storage"),
    "frozen": Proof("partial_request", "with every gradient wanted", "frozen"),
    "autograd": Proof("partial_request", "with autograd on", "autograd"),
    "threads": Proof("thread_dependence", "on the run's own thread count", "threads"),
    "sequence": DEPENDS_ON_HISTORY,
    "normalized_axes": Proof(
        "normalized_axes",
        "with those axes flattened into one",
        convention=(("normalized_axes", 1),),
        takes_any_form=True,
    ),
}
_AROUND_THE_CALL = ("sequence", "normalized_axes")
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
    recipes = [fresh, fresh.but(running="matching", weights="normal", offset=2)]
    if symptom.recipe.weights == "initial":  # a new layer's values are as plain, and may be what it takes
        recipes.append(fresh.but(weights="initial", running=symptom.recipe.running))
    for recipe in recipes:
        if (seen := symptom.seen_in(lab.measure(recipe))) and seen.is_gross:
            return seen
    return None


def _by_call(axes: tuple[str, ...], lab: Lab, symptom: Symptom) -> Outcome:
    """The same values come out right in a plain call, on this input and on a fresh one."""
    own = symptom.recipe
    odd = [axis for axis in axes if axis in own.call_axes]
    if not odd or symptom.measurement.fatal or not (fresh := on_fresh_plain_values(lab, symptom)):
        return None
    for axis in odd:
        if all(is_fixed_in(s, lab, s.recipe.but(**{axis: PLAIN_CALL[axis]})) for s in (symptom, fresh)):
            return _with_evidence(_proof_for(axis, own), symptom)
    return None


def _proof_for(axis: str, recipe: Recipe) -> Proof:
    return _OVERLAP if axis == "sequence" and recipe.sequence in OVERLAPPING_CALLS else _PROOFS[axis]


def _is_fixed_alike(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """For a known defect the error need not be gross. It is enough that the same change removes it."""
    own = symptom.recipe
    for axis in (
        axis for axis in _AROUND_THE_CALL if axis in own.call_axes and not symptom.measurement.fatal
    ):
        proof = _proof_for(axis, own)
        if proof.key == known.key and is_fixed_in(symptom, lab, own.but(**{axis: PLAIN_CALL[axis]})):
            return replace(proof, evidence=f"This case fails; {proof.evidence}, it comes out right.")
    return None


def _with_evidence(proof: Proof, symptom: Symptom) -> Proof:
    trouble = f"{symptom.output} is far off" if symptom.output else "the call fails"
    return replace(
        proof, evidence=f"Here and on a fresh input {trouble}; {proof.evidence}, it comes out right."
    )


def _by_both_parameters(lab: Lab, symptom: Symptom) -> Outcome:
    """The same numbers come out right once the absent parameter is passed as ones, or as zeros."""
    own, fresh = symptom.recipe, on_fresh_plain_values(lab, symptom)
    for seen in (symptom, fresh):
        if not seen:
            return None
        values, given = lab.values(seen.recipe), own.parameters[0]
        neutral = float(own.omitted == "weight" and not lab.conventions.one_plus_weight)
        both = values.with_tensors({own.omitted: np.full_like(getattr(values, given), neutral)})
        trial = lab.trial(seen.recipe.but(omitted=""), seen.output, both)
        if not trial or not seen.is_gone_in(trial.measurement):
            return None
    proof = Proof(
        "parameter_handling",
        f"with a {own.omitted} of {neutral:g}s passed in",
        f"no {own.omitted}",
        title=f"It mishandles a call with a {given} but no {own.omitted}",
        remedy="Test the weight and the bias for None separately, in both passes.",
    )
    return _with_evidence(proof, symptom)


def _has_one_parameter(lab: Lab, symptom: Symptom) -> bool:
    return lab.op.centred and len(symptom.recipe.parameters) == 1


OTHER_CALLS = Experiment(
    name="other calls on the layer, or several normalised axes",
    run=partial(_by_call, _AROUND_THE_CALL),
    confirm=_is_fixed_alike,
    goes_first=always,
)
ONE_PARAMETER = Experiment(
    name="an absent weight or bias", applies=_has_one_parameter, run=_by_both_parameters, goes_first=always
)
PLAIN_CALL_FIXES = Experiment(
    name="a storage offset, or a request for only some gradients",
    run=partial(_by_call, ("storage", "frozen", "autograd")),
    goes_first=always,
)
THREADS = Experiment(name="a dependence on the thread count", run=partial(_by_call, ("threads",)))
