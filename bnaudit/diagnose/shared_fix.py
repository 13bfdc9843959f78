"""When several losses are one defect, since they take one fix.

A kernel may have other code for a special kind of call, such as a non-contiguous one. If that code computes
in the data's own 16 bits, then all its roundings and overflows go with one change. The first of them that is
found is the parent of the others.
"""

from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.experiments.overflow import is_gone_in_fp32
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import is_gradient
from bnaudit.results.call_facts import LAYOUT_FLAGS
from bnaudit.results.conditions import Conditions

_OF_THE_FORMAT = (
    "low_precision_statistics",
    "low_precision_accumulation",
    "output_rounding",
    "range_overflow",
    "unknown",
)
_PICKS_CODE = (*LAYOUT_FLAGS, "all_half")


def _is_of_the_format(proof: Proof, symptom: Symptom) -> bool:
    is_narrow = proof.cause in _OF_THE_FORMAT and proof.kind != "logic" and proof.mechanism != "unfused"
    return is_narrow and symptom.recipe.format.itemsize == 2


def special_call_of(defect: Defect) -> Conditions | None:
    """The kind of call that picks its code, for a loss in the data's format that needs one."""
    clauses = tuple(c for c in defect.conditions.clauses if all(one.fact in _PICKS_CODE for one in c))
    is_special = clauses and not defect.parent and _is_of_the_format(defect.proof, defect.example)
    return Conditions(clauses) if is_special else None


def in_same_code(defects: Defects, symptom: Symptom) -> list[Defect]:
    """The defects whose special code this call runs. Those of the symptom's own pass come first."""
    facts, is_backward = symptom.facts, is_gradient(symptom.output)
    found = [
        defect
        for defect in defects
        if facts["half"] and (call := special_call_of(defect)) and call.hold(facts)
        if defect.reaches(symptom) or (is_backward and is_gradient(defect.example.output))
    ]
    return sorted(found, key=lambda defect: is_gradient(defect.example.output) != is_backward)


def parent_of(defects: Defects, lab: Lab, symptom: Symptom, proof: Proof) -> Defect | None:
    """The known defect of which a newly proved one is another effect."""
    for defect in defects:
        if proof.formula and defect.proof.formula and defect.proof.formula.words == proof.formula.words:
            return defects.root_of(defect)  # one helper that both passes call
    if not _is_of_the_format(proof, symptom):
        return None
    parents = in_same_code(defects, symptom)
    # What is held in fp16 has its range too. Only the variance's own overflow stands alone.
    is_of_a_statistic = proof.mechanism == "forward small" or proof.stage in (
        "normalisation",
        "running_update",
    )
    if proof.cause == "range_overflow" and is_of_a_statistic:
        holding = (d for d in defects.reaching(symptom) if d.proof.cause == "low_precision_statistics")
        parents += (defect for defect in holding if defect.proof.formula and not defect.parent)
    return parents[0] if parents and is_gone_in_fp32(lab, symptom) else None
