"""Trying the caller's own changes on the inputs that fail."""

from collections.abc import Sequence

from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.floats.formats import FORMATS
from bnaudit.paths.workarounds import CHANGES, Change
from bnaudit.results import Measurement, Workaround

Failure = tuple[Lab, Symptom]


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
    """The call with this change, if the symptom is then gone altogether."""
    lab, symptom = failure
    after = lab.worked_around(symptom.recipe, name) if _is_open(failure, CHANGES[name]) else None
    if not after or not after.outputs or (symptom.output and symptom.output not in after.outputs):
        return None
    return None if after.exceeds(outputs=[symptom.output] if symptom.output else after.outputs) else after


def _slowdown(failure: Failure, name: str) -> float | None:
    lab, symptom = failure
    if lab.path.device != "cpu":  # the change is made on the host, so its time would say nothing
        return None
    runs = (lab.observe([symptom.recipe], stage="timing", twice=False, workaround=w) for w in ("", name))
    before, after = (seen[0].measurement.seconds if seen else None for seen in runs)
    return after / before if before and after else None


def best_workaround(example: Failure, others: Sequence[Failure]) -> tuple[str, Workaround] | None:
    """The least intrusive change that fixes the example and at least half of all, and its key in CHANGES."""
    lab, symptom = example
    failures, counts = [example, *others], {}
    for name in () if symptom.measurement.fatal else CHANGES:
        if fixed_by(example, name):
            counts[name] = sum(bool(fixed_by(failure, name)) for failure in failures)
            if counts[name] == len(failures):
                break
    if not counts:
        return None
    best = max(counts, key=counts.__getitem__)
    name = next((name for name in counts if 2 * counts[name] >= len(failures)), best)
    after, output = fixed_by(example, name), symptom.output or "y"
    assert after
    largest = max((f for f in failures if fixed_by(f, name)), key=lambda f: f[1].recipe.elements)
    return name, Workaround(
        CHANGES[name].words,
        code_for(lab, CHANGES[name]),
        tried=len(failures),
        fixed=counts[name],
        error_before=None if symptom.severity.fault else symptom.error.relative,
        error=after.outputs[output].relative,
        slowdown=_slowdown(largest, name),
        otherwise=CHANGES[best].words if best != name and counts[best] == len(failures) else "",
    )
