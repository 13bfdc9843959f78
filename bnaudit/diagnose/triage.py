"""From many failing cases to one finding for each cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bnaudit.diagnose import Diagnosis
from bnaudit.diagnose.causes import CAUSES, Explanation
from bnaudit.diagnose.explain import explain
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.script import standalone_script
from bnaudit.diagnose.simplify import Simplified, simplified
from bnaudit.diagnose.smallest import smallest
from bnaudit.diagnose.symptom import GROSS, Symptom
from bnaudit.inputs.presets import PRESETS
from bnaudit.outputs import FULL_SIZE, GRADIENT_SUMS, MEANS, RUNNING_STATISTICS, VARIANCES
from bnaudit.recipe import COUNTED_RANGES, Recipe
from bnaudit.results import Finding, Measurement, Severity

_BAND = 256  # an error this many times smaller than an explained one is looked into on its own
_INHERITED = 64  # and one this many times larger than the error upstream of it
_VERY_LONG = 4096
_OWN_OUTPUT_ONLY = ("output_rounding", "momentum_convention", "output_format", "crash")


@dataclass(frozen=True)
class _Study:
    """One symptom that was looked into, and those that it accounts for."""

    original: Symptom
    simple: Simplified
    explanation: Explanation
    alike: list[Symptom] = field(default_factory=list)

    def accounts_for(self, other: Symptom) -> bool:
        own = self.original
        if _family(other.output) != _family(own.output) or other.fault != own.fault:
            return False
        if own.fault:
            return self.explanation.cause != "stride_handling" or self.simple.is_like(other.recipe)
        if other.recipe.n > _VERY_LONG >= own.recipe.n and self.explanation.cause != "serial_summation":
            return False  # long sums go wrong in ways of their own
        if self.explanation.cause == "serial_summation":  # shows on any values, at up to n units of roundoff
            return other.recipe.n > 64 and other.capped_ratio <= min(4 * own.capped_ratio, other.recipe.n**2)
        return own.capped_ratio / _BAND <= other.capped_ratio <= 4 * own.capped_ratio and self.simple.is_like(
            other.recipe
        )

    def resembles(self, other: Symptom) -> bool:
        """Whether another symptom is loosely like this one, for what is left when the looking stops."""
        own = self.original
        if self.explanation.cause == "stride_handling":  # it has no slight form
            return False
        same_kind = (_family(other.output), other.fault) == (_family(own.output), own.fault)
        return same_kind and other.capped_ratio <= 4 * own.capped_ratio and self.simple.is_like(other.recipe)

    def spreads_to(self, source: Symptom, other: Symptom) -> bool:
        """Whether an error in one output of a call accounts for that in a later one."""
        cause = self.explanation.cause
        if other.step <= source.step or other.fault:
            return False
        if cause in _OWN_OUTPUT_ONLY or (source.output == "running_var" and cause == "variance_convention"):
            return False
        if source.output in RUNNING_STATISTICS and source.fault:
            return False
        return other.capped_ratio <= _INHERITED * source.capped_ratio


def _family(output: str) -> str:
    return next((family[0] for family in (MEANS, VARIANCES, GRADIENT_SUMS) if output in family), output)


def _urgency(symptom: Symptom) -> tuple[bool, float, int]:
    """Which symptom to study first. Among gross ones the smallest input leads, as it is the cheapest."""
    return symptom.is_wrong, symptom.capped_ratio, -symptom.recipe.elements


class _Triage:
    def __init__(self, lab: Lab, measurements: Sequence[Measurement]) -> None:
        self._lab = lab
        # In an order of their own, so that it does not matter how the sweep's work was split.
        failing = sorted((m for m in measurements if m.exceeds()), key=lambda m: repr(m.recipe))
        self._pending = [s for m in failing if m.recipe.range in COUNTED_RANGES for s in Symptom.all_in(m)]
        self._explained: dict[tuple[Recipe, str], Explanation] = {}
        self._queue = {s: (_family(s.output), s.recipe.range == "wide") for s in self._pending}
        self._turns: Counter[tuple[str, bool]] = Counter()
        self.studies: list[_Study] = []

    def run(self, patience: int) -> None:
        """Look into failures until none is left, or `patience` in a row have shown no new cause."""
        causes, fruitless = set(), 0
        while self._pending and fruitless < patience:
            self._study(self._next())
            cause = self.studies[-1].explanation.cause
            fruitless = fruitless + 1 if cause in causes else 0
            causes.add(cause)
        for symptom in self._pending:
            if kin := [study for study in self.studies if study.resembles(symptom)]:
                min(kin, key=lambda study: study.original.capped_ratio).alike.append(symptom)

    def _next(self) -> Symptom:
        """The worst symptom of whichever output and range has had the fewest turns."""

        fewest = min(self._turns[self._queue[s]] for s in self._pending)
        chosen = max((s for s in self._pending if self._turns[self._queue[s]] == fewest), key=_urgency)
        same_call = (s for s in self._pending if s.measurement is chosen.measurement)
        upstream = [s for s in same_call if s.capped_ratio * _INHERITED >= chosen.capped_ratio]
        chosen = min(upstream, key=lambda s: s.step)
        self._turns[self._queue[chosen]] += 1
        return chosen

    def _study(self, symptom: Symptom) -> None:
        if symptom.measurement.fatal:  # every further try would cost a worker
            simple = Simplified(symptom, frozenset())
        else:
            simple = simplified(self._lab, symptom)
        key = simple.symptom.recipe, symptom.output
        if key not in self._explained:
            self._explained[key] = explain(self._lab, simple.symptom)
        study = _Study(symptom, simple, self._explained[key])
        self.studies.append(study)
        sources: dict[int, list[Symptom]] = {}
        for s in self._pending:
            if s is symptom or study.accounts_for(s):
                sources.setdefault(id(s.measurement), []).append(s)
        for s in self._pending:
            if any(
                s is source or study.spreads_to(source, s) for source in sources.get(id(s.measurement), ())
            ):
                study.alike.append(s)
        taken = set(study.alike)
        self._pending = [s for s in self._pending if s not in taken]


def _grade(symptom: Symptom) -> tuple[bool, bool]:
    """Sorts errors that are too small to see, visible ones and wrong ones apart."""
    return symptom.is_wrong, symptom.is_visible


def _harm(symptom: Symptom) -> tuple[bool, Severity]:
    """Which symptom is a finding's worst. A gross finite error ranks with a fault: it raises no alarm."""
    return symptom.is_visible, symptom.severity._replace(fault=symptom.capped_ratio == GROSS)


def _clarity(symptom: Symptom) -> tuple[bool, bool, bool, bool, bool, int]:
    """Which symptom is the best example: a large error in what a network passes on, on ordinary inputs."""
    is_ordinary, output = symptom.recipe.range != "wide", symptom.output
    return *_grade(symptom), output in FULL_SIZE, is_ordinary, output == "y", -symptom.recipe.elements


def _finding(lab: Lab, studies: list[_Study]) -> Diagnosis:
    alike = [symptom for study in studies for symptom in study.alike]
    worst = max(alike, key=_harm)
    # Only from calls that were looked into, since the others' cause is inferred.
    examples = [
        (s, study) for study in studies for s in study.alike if s.measurement is study.original.measurement
    ]
    example, study = max(examples, key=lambda pair: _clarity(pair[0]))
    small = smallest(lab, study.simple if example is study.original else simplified(lab, example))
    cause, evidence = study.explanation
    script, inputs = standalone_script(lab, small, cause)
    as_harmful = [s.recipe.range for s in alike if _grade(s) == _grade(worst)]
    finding = Finding(
        "",
        cause,
        CAUSES[cause].title,
        evidence,
        CAUSES[cause].remedy,
        output=small.output,
        worst=worst.measurement,
        worst_output=worst.output,
        smallest=small.measurement,
        ranges=tuple(name for name in COUNTED_RANGES if any(s.recipe.range == name for s in alike)),
        cases=len({id(s.measurement) for s in alike}),
        script=script,
        harmful_from=min(as_harmful, key=COUNTED_RANGES.index),
    )
    return Diagnosis(finding, inputs)


def findings_of(lab: Lab, measurements: Sequence[Measurement]) -> list[Diagnosis]:
    """One path's findings in one dtype and params. The extreme range gives none."""
    triage = _Triage(lab, measurements)
    triage.run(PRESETS[lab.plan.preset].patience)
    by_cause: dict[str, list[_Study]] = {}
    for study in triage.studies:
        by_cause.setdefault(study.explanation.cause, []).append(study)
    return [_finding(lab, studies) for studies in by_cause.values()]
