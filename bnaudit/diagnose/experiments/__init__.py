"""The experiments, in the order of trial. The first whose prediction comes true names the cause."""

from dataclasses import replace
from typing import NamedTuple

from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.experiments import (
    accumulators,
    bounds,
    call_options,
    cancellation,
    declared_rounding,
    faults,
    formula_fit,
    moved_values,
    overflow,
    saved_values,
    strides,
    unexplained,
    without_formula,
)
from bnaudit.diagnose.first_stage import first_stage
from bnaudit.diagnose.lab import LARGEST_TRIAL, Lab
from bnaudit.diagnose.proof import REFUTED, Experiment, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom
from bnaudit.inputs.grid import fitted
from bnaudit.norms.outputs import BACKWARD, STAGES

# A formula says more than a change does, so only what would spoil its fit comes before it.
EXPERIMENTS = (
    declared_rounding.DECLARED_ROUNDING,
    call_options.OTHER_CALLS,
    bounds.SIZE,
    faults.FAULT,
    faults.HISTORY,
    call_options.PLAIN_CALL_FIXES,
    call_options.ONE_PARAMETER,
    bounds.READS_OUTSIDE,
    strides.LOST_UPDATE,
    formula_fit.FORMULA,
    strides.VECTOR_STRIDES,  # zeros that are read past a weight's end look like an unwritten tail
    moved_values.UNWRITTEN_TAIL,
    strides.TENSOR_STRIDES,
    moved_values.OTHER_CHANNELS,
    moved_values.SPIKES,
    moved_values.ORDER,
    call_options.THREADS,
    overflow.RESCALING,
    cancellation.OFF_CENTRE,
    cancellation.FIRST_VALUE,
    accumulators.LONG_SUMS,
    accumulators.NARROW_SUMS,
    saved_values.INVERSE_STD,
    saved_values.SAVED_VALUE,
    overflow.WIDENING,
)
WITHOUT_FORMULA = (
    call_options.OTHER_CALLS,
    faults.FAULT,
    faults.HISTORY,
    call_options.PLAIN_CALL_FIXES,
    bounds.READS_OUTSIDE,
    strides.VECTOR_STRIDES,
    without_formula.STRIDES,
    without_formula.PATTERN,
    call_options.THREADS,
    without_formula.EPS,
    without_formula.SIXTEEN_BITS,
    without_formula.OFF_CENTRE,
    without_formula.LONG_SUMS,
)


class Explanation(NamedTuple):
    symptom: Symptom
    experiment: Experiment
    proof: Proof


def _as_overflow(lab: Lab, found: Explanation) -> Explanation:
    """Any narrow sum predicts the same overflow, so it is named only if its rounding shows too."""
    symptom, experiment, proof = found
    if proof.cause != "low_precision_accumulation" or not proof.formula or not symptom.is_gross:
        return found
    if not isinstance(rescaled := overflow.RESCALING.outcome(lab, symptom), Proof):
        return found
    if not overflow.is_overflow_of_variance(lab, symptom):
        for recipe in (symptom.recipe, lab.on_plain_shapes(symptom.recipe)[0]):
            in_range = symptom.seen_in(lab.measure(lab.widened(plain(recipe))))
            if in_range and experiment.again(lab, in_range, proof):
                return found
    return Explanation(symptom, overflow.RESCALING, rescaled)


def explain(lab: Lab, symptom: Symptom) -> Explanation:
    ruled_out = []
    every = WITHOUT_FORMULA if lab.op.has_reference else EXPERIMENTS
    affordable = every if symptom.recipe.elements <= LARGEST_TRIAL else (bounds.SIZE, faults.FAULT)
    for experiment in sorted(affordable, key=lambda each: not each.goes_first(lab, symptom)):
        outcome = experiment.outcome(lab, symptom)
        if outcome is REFUTED:
            ruled_out.append(experiment.name)
        elif isinstance(outcome, Proof) and CAUSES[outcome.cause].is_named_for(lab.op):
            _, proving, proof = _as_overflow(lab, Explanation(symptom, experiment, outcome))
            misreads = (
                proof.cause in ("stride_handling", "storage_offset") and proof.mechanism != "parameters"
            )
            stage = proof.stage or first_stage(lab, symptom, misreads=misreads)
            return Explanation(symptom, proving, replace(proof, stage=stage))
    return Explanation(symptom, unexplained.NO_CAUSE, unexplained.described(lab, symptom, tuple(ruled_out)))


def explain_a_clearer_view(lab: Lab, found: Explanation) -> Explanation:
    """Several roundings may meet in one output. Another output, or a far-off mean, may show one alone."""
    symptom, _, proof = found
    if proof.cause != "unknown" or proof.kind != "precision" or symptom.is_non_finite or lab.op.has_reference:
        return found
    own, is_backward = symptom.recipe, symptom.output in BACKWARD
    far = symptom.seen_in(lab.measure(fitted(own.but(offset=max(own.offset, formula_fit.FAR)))))
    last = [each for each in Symptom.all_in(symptom.measurement) if (each.output in BACKWARD) == is_backward][
        -1
    ]
    for view in (last, far):
        if (
            not view
            or view.fault
            or view.is_non_finite
            or (view.recipe, view.output) == (own, symptom.output)
        ):
            continue
        fit = formula_fit.FORMULA.outcome(lab, view)
        if (
            isinstance(fit, Proof)
            and CAUSES[fit.cause].kind == "precision"
            and symptom.output in STAGES[fit.stage]
        ):
            return Explanation(view, formula_fit.FORMULA, fit)
    return found
