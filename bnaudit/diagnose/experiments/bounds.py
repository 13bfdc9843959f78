"""Proof that an index goes astray, by changing what lies next to a tensor, or the tensor's size."""

import math

from bnaudit.cases.recipe import DENSE_LAYOUTS, Recipe
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof, always
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import FULL_SIZE
from bnaudit.results import Measurement
from bnaudit.results.conditions import Condition
from bnaudit.wording import joined

_HALVINGS = 3
_REPEATS = 8


def _has_nan(m: Measurement | None, output: str) -> bool:
    return bool(m and output in m.outputs and m.outputs[output].non_finite)


def _follows_its_zone(lab: Lab, own: Recipe, name: str, output: str) -> bool:
    """A kernel that reads stale memory gives NaN by chance, so it must come and go with that in the zone."""
    filled = own.but(nan_around=(name,))
    if not _has_nan(lab.measure(filled), output):
        return False
    calls = lab.observe([lab.fitted(own), lab.fitted(filled)] * _REPEATS)
    return [_has_nan(call.measurement, output) for call in calls] == [False, True] * _REPEATS


def read_beyond(lab: Lab, symptom: Symptom) -> list[str]:
    """The tensors next to which a NaN reaches the output."""
    own, output = symptom.recipe.but(nan_around=()), symptom.output
    filled = own.but(nan_around=lab.op.inputs)
    if _has_nan(lab.measure(own), output) or not _has_nan(lab.measure(filled), output):
        return []
    return [name for name in lab.op.inputs if _follows_its_zone(lab, own, name, output)]


def _by_nan_around(lab: Lab, symptom: Symptom) -> Outcome:
    if not (read := joined(read_beyond(lab, symptom))):
        is_nan_anyway = _has_nan(lab.measure(symptom.recipe.but(nan_around=())), symptom.output)
        return None if is_nan_anyway else REFUTED
    words = f"{symptom.output} turns NaN when the memory next to {read} does, though no input has changed."
    return Proof(
        "out_of_bounds", words, "read", title=f"It reads outside {read}, and that reaches the result"
    )


def _is_dense(lab: Lab, symptom: Symptom) -> bool:
    """A misread stride or offset may lead outside too, and says more."""
    own = symptom.recipe
    return own.layout in DENSE_LAYOUTS and not own.storage.nonzero() and not symptom.is_costly


def _by_fewer(lab: Lab, symptom: Symptom) -> Outcome:
    """The same values come out right when they are repeated less often."""
    own = symptom.recipe
    axis = max((0, 1), key=own.shape.__getitem__)
    for halvings in range(_HALVINGS):
        size = (1 << (own.shape[axis] - 1).bit_length() - 1 >> halvings) - 1
        smaller = own.but(shape=(*own.shape[:axis], size, *own.shape[axis + 1 :]))
        if symptom.is_gone_in(lab.measure(smaller)):
            words = f"The same values are right in a tensor of shape {smaller.shape}, and not in {own.shape}."
            # A limit on the rows is one on the elements too, and the experiment cannot tell which it is.
            least = Condition("elements", ">", 2 ** math.floor(math.log2(size)))
            return Proof("size_limit", words, stage="call", scope=((least,),), pattern=words)
    return REFUTED


def _is_far_off_in_a_huge_case(lab: Lab, symptom: Symptom) -> bool:
    """A long sum loses digits with size too."""
    is_of_elements = symptom.output in FULL_SIZE or symptom.fault == "crashed"
    return symptom.is_huge and symptom.is_gross and is_of_elements


READS_OUTSIDE = Experiment(
    name="a read outside a tensor", applies=_is_dense, run=_by_nan_around, goes_first=always
)
SIZE = Experiment(
    name="a limit on the size", applies=_is_far_off_in_a_huge_case, run=_by_fewer, goes_first=always
)
