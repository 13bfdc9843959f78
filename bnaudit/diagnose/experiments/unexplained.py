"""What can be said of an error when no experiment explains it: where it starts, and what it looks like."""

from dataclasses import replace

from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.error_pattern import kind_of, pattern_of
from bnaudit.diagnose.first_stage import first_stage
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Experiment, Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import SAVED_STATISTICS
from bnaudit.results.root_causes import STAGE_NAMES
from bnaudit.wording import joined


def _worded(lab: Lab, symptom: Symptom, proof: Proof) -> Proof:
    sentences = [f"{symptom.describe()}.", pattern_of(lab, symptom)]
    if proof.ruled_out:
        sentences.append(f"Ruled out: {joined(proof.ruled_out)}.")
    is_alone = symptom.output in SAVED_STATISTICS and not symptom.measurement.outputs["y"].exceeds()
    title = f"An unexplained error in {symptom.output if is_alone else STAGE_NAMES[proof.stage]}"
    return replace(proof, evidence=" ".join(filter(None, sentences)), title=title)


def described(lab: Lab, symptom: Symptom, ruled_out: tuple[str, ...] = ()) -> Proof:
    stage, kind, remedy = first_stage(lab, symptom), kind_of(lab, symptom), CAUSES["unknown"].remedy
    blank = Proof("unknown", "", stage, stage, "", remedy, kind, output=symptom.output, ruled_out=ruled_out)
    return _worded(lab, symptom, blank)


def _is_alike(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """With no cause to test for, all that can be asked is that the error starts in the same stage."""
    if symptom.fault or (symptom.output != known.output and first_stage(lab, symptom) != known.stage):
        return None
    return _worded(lab, symptom, known)


NO_CAUSE = Experiment(name="an unknown cause", run=described, confirm=_is_alike)
