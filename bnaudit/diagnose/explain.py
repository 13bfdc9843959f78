"""The order in which experiments are tried. The first whose prediction comes true names the cause."""

from dataclasses import replace
from functools import partial

from bnaudit.diagnose import accumulators, arithmetic, fits, influence, ranges, structure
from bnaudit.diagnose.causes import CAUSES, Experiment, Kind, Proof, RuledOut, is_named
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.pattern import kind_of, pattern_of
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.stage import first_stage
from bnaudit.diagnose.symptom import Symptom
from bnaudit.inputs.grid import fitted
from bnaudit.ops import BATCH_NORM
from bnaudit.outputs import BACKWARD, GRADIENT_SUMS, SAVED_STATISTICS, STAGES
from bnaudit.results.root_causes import STAGE_NAMES
from bnaudit.wording import joined

# A formula says more than a change does, so only what would spoil its fit comes before it.
_EXPERIMENTS: tuple[Experiment, ...] = (
    structure.by_fault,
    structure.by_history,
    structure.by_call,
    structure.by_lost_update,
    fits.by_formula,
    structure.by_vector_strides,  # zeros that are read past a weight's end look like an unwritten tail
    influence.by_unwritten_tail,
    structure.by_strides,
    influence.by_other_channels,
    influence.by_spikes,
    influence.by_order,
    structure.by_threads,
    ranges.by_rescaling,
    arithmetic.by_cancellation,
    arithmetic.by_first_value,
    accumulators.by_length,
    accumulators.by_narrow_sums,
    arithmetic.by_inverse_std,
    arithmetic.by_saved_value,
    ranges.by_widening,
)
# These have been tried on seeded faults of batch norm alone.
_OF_BATCH_NORM = (
    influence.by_other_channels,
    influence.by_spikes,
    influence.by_order,
    arithmetic.by_inverse_std,
    arithmetic.by_saved_value,
)


def _unknown(lab: Lab, symptom: Symptom, stage: str, kind: Kind, ruled_out: list[str]) -> Proof:
    sentences = (
        f"{symptom.describe()}.",
        pattern_of(lab, symptom),
        f"Ruled out: {joined(ruled_out)}." if ruled_out else "",
    )
    is_alone = symptom.output in SAVED_STATISTICS and not symptom.measurement.outputs["y"].exceeds()
    title = f"An unexplained error in {symptom.output if is_alone else STAGE_NAMES[stage]}"
    again = partial(_is_alike, stage, kind, ruled_out, symptom)
    return Proof("unknown", " ".join(filter(None, sentences)), again, stage, stage, title, kind=kind)


def _is_alike(
    stage: str, kind: Kind, ruled_out: list[str], first: Symptom, lab: Lab, symptom: Symptom
) -> Proof | None:
    """With no cause to test for, all that can be asked is that the error starts in the same stage."""
    if symptom.fault or (symptom.output != first.output and first_stage(lab, symptom) != stage):
        return None
    return _unknown(lab, symptom, stage, kind, ruled_out)


def _as_overflow(lab: Lab, symptom: Symptom, proof: Proof) -> Proof | None:
    """Any narrow sum predicts the same overflow, so it is named only if its rounding shows too."""
    if proof.cause != "low_precision_accumulation" or not proof.formula or not symptom.is_gross:
        return None
    overflow = ranges.by_rescaling(lab, symptom)
    if not isinstance(overflow, Proof):
        return None
    if ranges.is_overflow_of_variance(lab, symptom):
        return overflow
    own = symptom.recipe
    for recipe in (own, lab.on_plain_shapes(own)[0]):
        in_range = symptom.seen_in(lab.measure(lab.widened(plain(recipe))))
        if in_range and proof.again(lab, in_range):
            return None
    return overflow


def explain(lab: Lab, symptom: Symptom) -> Proof:
    # Any formula that gives NaN would match a NaN, so overflow is tested first.
    experiments = (*_EXPERIMENTS[:3], *[ranges.by_rescaling] * symptom.is_non_finite, *_EXPERIMENTS[3:])
    # A sum that has stalled looks as though its last terms were dropped.
    if symptom.output in GRADIENT_SUMS and not symptom.recipe.grouping.pools:
        experiments = (*experiments[:4], accumulators.by_narrow_sums, *experiments[4:])
    ruled_out = []
    left_out = () if lab.plan.op == BATCH_NORM else _OF_BATCH_NORM
    for experiment in (each for each in dict.fromkeys(experiments) if each not in left_out):
        outcome = experiment(lab, symptom)
        if isinstance(outcome, RuledOut):
            ruled_out.append(outcome.what)
        elif outcome and is_named(outcome.cause, lab.plan.op):
            outcome = _as_overflow(lab, symptom, outcome) or outcome
            misreads = (
                outcome.cause in ("stride_handling", "storage_offset") and outcome.mechanism != "parameters"
            )
            return replace(outcome, stage=outcome.stage or first_stage(lab, symptom, misreads=misreads))
    return _unknown(lab, symptom, first_stage(lab, symptom), kind_of(lab, symptom), ruled_out)


def explained(lab: Lab, symptom: Symptom, *, is_new: bool) -> tuple[Symptom, Proof]:
    """The proof for a symptom; or, for a new rounding error that has none, for a clearer view of it.

    Several roundings may meet in one output. Another output, or a far-off mean, may show one alone.
    """
    proof = explain(lab, symptom)
    if proof.cause != "unknown" or proof.kind != "precision" or not is_new or symptom.is_non_finite:
        return symptom, proof
    far = symptom.seen_in(
        lab.measure(fitted(symptom.recipe.but(offset=max(symptom.recipe.offset, fits.FAR))))
    )
    same_pass = [
        s
        for s in Symptom.all_in(symptom.measurement)
        if (s.output in BACKWARD) == (symptom.output in BACKWARD)
    ]
    for view in (same_pass[-1], far):
        is_other = (
            view and (view.recipe, view.output) != (symptom.recipe, symptom.output) and not view.is_non_finite
        )
        found = fits.by_formula(lab, view) if view and is_other and not view.fault else None
        if (
            view
            and isinstance(found, Proof)
            and is_named(found.cause, lab.plan.op)
            and CAUSES[found.cause].kind == "precision"
            and symptom.output in STAGES[found.stage]
        ):
            return view, found
    return symptom, proof
