"""What can be said of an error when no experiment explains it: where it starts, and what it looks like."""

from dataclasses import replace

from bnaudit.diagnose.error_pattern import kind_of, pattern_of
from bnaudit.diagnose.first_stage import first_stage
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Experiment, Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import SAVED_STATISTICS
from bnaudit.wording import joined

_STAGE_NAMES = {
    "statistics": "the mean or the variance",
    "normalisation": "y from the mean and the variance",
    "running_update": "the new running statistics",
    "backward_sums": "the sums of the backward pass",
    "dx": "dx from dy and the sums",
}


def _worded(lab: Lab, symptom: Symptom, proof: Proof) -> Proof:
    trial = lab.trial(symptom.recipe, symptom.output)
    sentences = [f"{symptom.describe()}.", pattern_of(trial, symptom.output) if trial else ""]
    if proof.ruled_out:
        sentences.append(f"Ruled out: {joined(proof.ruled_out)}.")
    return replace(proof, evidence=" ".join(filter(None, sentences)))


def described(lab: Lab, symptom: Symptom, ruled_out: tuple[str, ...] = ()) -> Proof:
    stage, output = first_stage(lab, symptom), symptom.output
    is_alone = output in SAVED_STATISTICS and not symptom.measurement.outputs["y"].exceeds()
    place = output if is_alone or stage == "call" or lab.op.has_reference else _STAGE_NAMES[stage]
    kind = kind_of(lab, symptom)
    remedy = f"Start with the code that computes {place}."
    if kind == "precision":
        remedy = f"Compute {place} in a wider type, one step at a time, to find the step that loses digits."
    blank = Proof(
        "unknown",
        "",
        mechanism=stage,
        stage=stage,
        title=f"{output} is off, and the cause is not known",
        remedy=remedy,
        kind=kind,
        output=output,
        ruled_out=ruled_out,
    )
    return _worded(lab, symptom, blank)


def _is_alike(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """With no cause to test for, all that can be asked is that the error starts in the same stage."""
    if symptom.fault or (symptom.output != known.output and first_stage(lab, symptom) != known.stage):
        return None
    return _worded(lab, symptom, known)


NO_CAUSE = Experiment(name="an unknown cause", run=described, confirm=_is_alike)
