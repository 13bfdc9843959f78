"""Step 1: a failure that is like one already explained needs no experiment of its own."""

import math
from collections.abc import Iterable, Sequence

from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.lab import CHEAP
from bnaudit.diagnose.symptom import ALIKE, CLEAR, Symptom
from bnaudit.floats.formats import FORMATS
from bnaudit.results import Measurement

# A member stands for the symptoms of its kind whose ratio is at most so many times smaller or larger.
# Any other is tested, since it may be a second defect inside the first one's conditions.
_SMALLER, _LARGER = 256, 4
_FEW_VALUES = 8  # on fewer, any rounding looms large and many formulas agree by chance

Failure = Sequence[Symptom]  # of one call, in the order of computing


def _obscurity(failure: Failure) -> tuple[object, ...]:
    recipe, size = failure[0].recipe, max(symptom.capped_ratio for symptom in failure)
    return (
        any(symptom.is_non_finite for symptom in failure),
        list(FORMATS).index(recipe.dtype),
        recipe.params != "fp32",
        size < CLEAR or recipe.n < _FEW_VALUES,
        recipe.range == "wide",
        not any(symptom.is_gross for symptom in failure),
        max(recipe.elements, CHEAP // 64),
        -size,
    )


def clearest_first(measurements: Iterable[Measurement]) -> list[Failure]:
    """A defect that is found on a clear case makes short work of its harder ones."""
    return sorted((Symptom.all_in(m) for m in measurements if m.exceeds()), key=_obscurity)


def is_of_like_size(symptom: Symptom, seen: Symptom, larger: float = _LARGER) -> bool:
    return seen.capped_ratio / _SMALLER <= symptom.capped_ratio <= seen.capped_ratio * larger


def distance(defect: Defect, symptom: Symptom) -> float:
    """How far its ratio is from that of a member which stands for it, in bits."""
    near = (m for m in defect.members_by_kind.get(symptom.kind, ()) if is_of_like_size(symptom, m))
    return min((abs(math.log2(symptom.capped_ratio / m.capped_ratio)) for m in near), default=math.inf)


def cluster(failure: Failure, defects: Defects) -> dict[Symptom, Defect | None]:
    """Each symptom with the defect that accounts for it, or None where only an experiment can tell.

    A defect accounts for its members, for what follows from one of its symptoms in the same call, and for
    symptoms like its members that meet its conditions.
    """
    call, owners = failure[0].measurement, dict[Symptom, Defect | None]()
    touching = [] if call.fatal else defects.touching(call)  # two deaths are alike only in their messages
    for symptom in failure:
        own = [defect for defect in defects if symptom in defect.members_by_kind.get(symptom.kind, ())]
        upstream = [
            defect
            for earlier, defect in owners.items()
            if defect and defect.reaches(symptom) and symptom.capped_ratio <= ALIKE * earlier.capped_ratio
        ]
        distances = {defect: distance(defect, symptom) for defect in touching}
        alike = sorted(
            (defect for defect in touching if distances[defect] < math.inf), key=distances.__getitem__
        )
        owners[symptom] = next(iter((*own, *upstream, *alike)), None)
    return owners
