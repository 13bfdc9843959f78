"""What a finding says of its size: its example's numbers, its largest error, and its reach."""

from collections.abc import Iterable, Mapping, Sequence

from bnaudit.diagnose.defect import Defect
from bnaudit.diagnose.error_pattern import pattern_of
from bnaudit.diagnose.lab import Lab, as_rows
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.diagnose.write_up.script_tensors import shortest
from bnaudit.floats.arrays import decode, format_of
from bnaudit.norms.outputs import BACKWARD, FULL_SIZE, RUNNING_STATISTICS
from bnaudit.results import Target
from bnaudit.results.findings import Reach, Row
from bnaudit.wording import digits_needed

_FEW = 4  # values, that fit on a line with their outputs


def short_row(lab: Lab, symptom: Symptom) -> Row | None:
    """The worst channel or row, if it is short and the output is of that one alone."""
    recipe, output = symptom.recipe, symptom.output
    is_its_own = output in FULL_SIZE or recipe.grouping.spans_batch
    trial = (
        lab.trial(recipe, output)
        if recipe.n <= _FEW and is_its_own and not (symptom.fault or symptom.is_costly)
        else None
    )
    if not trial or not (seen := symptom.seen_in(trial.measurement)):
        return None
    trial, precision = trial.around_worst(output, 1), digits_needed(seen.error.exact or 0.0, seen.error.got)
    tensors, inputs = trial.case.tensors(), {}
    needed = [
        "x",
        "z",
        *(["dy"] if output in BACKWARD else []),
        *([output] if recipe.training else RUNNING_STATISTICS),
    ]
    if recipe.weights != "initial" and output in FULL_SIZE:
        needed += ["weight"] if output in BACKWARD else ["weight", "bias"]
    for name in (name for name in needed if name in tensors):
        values = as_rows(tensors[name], trial.case)[0] if tensors[name].ndim > 1 else decode(tensors[name])
        inputs[name] = tuple(shortest(value, format_of(tensors[name])) for value in values.tolist())
    sides = (
        tuple(f"{value:.{precision}g}" for value in side(output)[0]) for side in (trial.got, trial.exact)
    )
    return Row(inputs, *sides)


def pattern_in(lab: Lab, example: Symptom, proof: Proof) -> str:
    """It stands beside the example, so its indices and counts must be the example's."""
    if proof.cause != "unknown":
        return proof.pattern
    trial = lab.trial(example.recipe, example.output)
    return pattern_of(trial, example.output) if trial else ""


def largest_share(symptoms: Iterable[Symptom]) -> tuple[float, str] | None:
    finite = (s for s in symptoms if s.output and not s.error.fault)
    return max(((s.measurement.share_in(s.output), s.output) for s in finite), default=None)


def reach_of(defect: Defect, target: Target, assigned: Mapping[Defect, Sequence[Symptom]]) -> Reach:
    parts = []
    for owner, symptoms in assigned.items():
        for symptom in symptoms:
            m = symptom.measurement
            if m.stage != "timing" or m.target != target or not defect.could_cause(symptom):
                continue
            if owner is defect:
                error = None if symptom.severity.fault else symptom.error.relative
                parts.append(Reach((m.series,), symptom.output, error))
            elif defect.applies(m):
                parts.append(Reach(hidden_in=(m.series,)))
    return Reach.combined(parts)
