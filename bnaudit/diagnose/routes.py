"""When several losses are one defect.

A kernel may have other code for a special kind of call. If that code computes in the data's own 16 bits, all
its roundings and overflows take one fix. The first that is found is the parent of the others.
"""

from collections.abc import Sequence

from bnaudit.diagnose.causes import Proof
from bnaudit.diagnose.defect import Defect, facts
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.ranges import is_gone_in_fp32
from bnaudit.diagnose.symptom import Symptom
from bnaudit.outputs import BACKWARD
from bnaudit.results.conditions import Conditions
from bnaudit.results.facts import LAYOUT_FLAGS

_OF_THE_FORMAT = (
    "low_precision_statistics",
    "low_precision_accumulation",
    "output_rounding",
    "range_overflow",
    "unknown",
)
_ROUTING = (*LAYOUT_FLAGS, "all_half")


def _is_of_the_format(proof: Proof, symptom: Symptom) -> bool:
    is_narrow = proof.cause in _OF_THE_FORMAT and proof.kind != "logic" and proof.mechanism != "unfused"
    return is_narrow and symptom.recipe.format.itemsize == 2


def route_of(defect: Defect) -> Conditions | None:
    """The conditions of the special call, for a loss in the data's format that takes one."""
    clauses = tuple(c for c in defect.conditions.clauses if all(one.fact in _ROUTING for one in c))
    is_route = clauses and not defect.parent and _is_of_the_format(defect.proof, defect.example)
    return Conditions(clauses) if is_route else None


def on_its_route(defects: Sequence[Defect], symptom: Symptom) -> list[Defect]:
    """The defects whose special code this call runs. Those of the symptom's own pass come first."""
    known, is_backward = facts(symptom.measurement), symptom.output in BACKWARD
    found = [
        d
        for d in defects
        if known["half"] and (route := route_of(d)) and route.hold(known)
        if d.reaches(symptom) or (is_backward and d.example.output in BACKWARD)
    ]
    return sorted(found, key=lambda d: (d.example.output in BACKWARD) != is_backward)


def parent_of(defects: Sequence[Defect], lab: Lab, symptom: Symptom, proof: Proof) -> Defect | None:
    """The known defect of which a newly proved one is another effect."""
    if same := [d for d in defects if proof.formula and d.proof.title == proof.title]:
        return same[0].parent or same[0]  # one helper that both passes call
    if not _is_of_the_format(proof, symptom):
        return None
    parents = on_its_route(defects, symptom)
    # What is held in fp16 has its range too. Only the variance's own overflow stands alone.
    if proof.cause == "range_overflow" and (
        proof.mechanism == "forward small" or proof.stage in ("normalisation", "running_update")
    ):
        holding = (d for d in defects if d.proof.cause == "low_precision_statistics" and d.proof.formula)
        parents += (
            d for d in holding if not d.parent and d.reaches(symptom) and d.applies(symptom.measurement)
        )
    return parents[0] if parents and is_gone_in_fp32(lab, symptom) else None
