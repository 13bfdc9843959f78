"""Trying the caller's own changes on the inputs that fail."""

from collections.abc import Sequence

from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.floats.formats import FORMATS
from bnaudit.paths.workarounds import CHANGES, Change
from bnaudit.results import Measurement, Workaround

Failure = tuple[Lab, Symptom]
_CLEARLY_LESS = 4  # times: more than another order of summation gains by luck


def code_for(lab: Lab, change: Change) -> str:
    return change.torch_code(lab.op) if lab.path.script_arrays == "torch" else change.numpy_code


def _is_open(failure: Failure, change: Change) -> bool:
    lab, own = failure[0], failure[1].recipe
    if change.dtype and (
        FORMATS[change.dtype].itemsize <= own.format.itemsize or change.dtype not in lab.path.dtypes
    ):
        return False
    if change.needs_channels and not own.grouping.spans_batch:
        return False
    return bool(code_for(lab, change)) and (not change.layout or lab.takes_layout(change.layout))


def fixed_by(failure: Failure, name: str) -> Measurement | None:
    """The call with this change, if the symptom is then gone, and has not just slipped under the limit."""
    lab, symptom = failure
    after = lab.worked_around(symptom.recipe, name) if _is_open(failure, CHANGES[name]) else None
    if not after or not after.outputs or (symptom.output and symptom.output not in after.outputs):
        return None
    outputs = [symptom.output] if symptom.output else list(after.outputs)
    is_smaller = all(after.outputs[each].ratio <= symptom.capped_ratio / _CLEARLY_LESS for each in outputs)
    return after if is_smaller and not after.exceeds(outputs=outputs) else None


def best_workaround(example: Failure, others: Sequence[Failure]) -> tuple[str, Workaround] | None:
    """The least intrusive change that fixes every one of these, and its key in CHANGES."""
    lab, symptom = example
    failures = list(dict.fromkeys((example, *others)))
    for name in () if symptom.is_costly else CHANGES:
        if (after := fixed_by(example, name)) and all(fixed_by(failure, name) for failure in failures):
            return name, Workaround(
                CHANGES[name].words,
                code_for(lab, CHANGES[name]),
                tried=len(failures),
                fixed=len(failures),
                error_before=None if symptom.severity.fault else symptom.error.relative,
                error=after.outputs[symptom.output or "y"].relative,
            )
    return None
