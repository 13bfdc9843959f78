"""Step 4: each failure goes to one defect."""

from collections.abc import Iterable

from bnaudit.diagnose.cluster_failures import Failure, cluster, distance
from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.symptom import Symptom


def likeliest(symptom: Symptom, defects: Defects) -> Defect | None:
    """For a symptom that no defect accounts for: the nearest of those whose conditions it meets."""
    return min(
        defects.reaching(symptom),
        key=lambda defect: (distance(defect, symptom), defect.proof.kind == "logic"),
        default=None,
    )


def assign(failures: Iterable[Failure], defects: Defects) -> dict[Defect, list[Symptom]]:
    """Each defect with its symptoms. A symptom that meets no defect's conditions is under none."""
    assigned: dict[Defect, list[Symptom]] = {defect: [] for defect in defects}
    for failure in failures:
        for symptom, owner in cluster(failure, defects).items():
            if owner := owner or likeliest(symptom, defects):
                assigned[owner].append(symptom)
    # An unexplained rounding error may have been met before a named defect's conditions grew to hold it.
    for unknown in [defect for defect in defects if defect.is_unknown and defect.proof.kind == "precision"]:
        named = (d for d in defects if not d.is_unknown and d.is_fused == unknown.is_fused)
        for defect in (defect for defect in named if defect.could_cause(unknown.example)):
            if all(defect.applies(symptom.measurement) for symptom in assigned[unknown]):
                assigned[defect] += assigned.pop(unknown)
                break
    return assigned
