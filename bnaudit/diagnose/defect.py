"""What is known of one defect, and of all the defects of one implementation. No step changes a record."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.proof import Experiment, Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import GRADIENT_SUMS, STAGES
from bnaudit.results import Measurement
from bnaudit.results.call_facts import Facts
from bnaudit.results.conditions import Conditions

_OF_ONE_SUM = ("low_precision_accumulation", "serial_summation", "dropped_elements")
_UNSOUGHT = Conditions(were_sought=False)


@dataclass(frozen=True)
class Neighbourhood:
    """What came of inputs that differ in one respect from those on which a defect shows."""

    tried: frozenset[Recipe] = frozenset()
    cleared: tuple[Measurement, ...] = ()  # the failure went
    suspects: tuple[Symptom, ...] = ()  # they fail too, by this defect or another, and are not yet tested
    doubts: tuple[Symptom, ...] = ()  # its test failed on these, but a rounding error's may by luck
    # Failing inputs, repeated along an axis, that still fail. Their values are not their recipes' own.
    repeats: dict[Recipe, Facts] = field(default_factory=dict)
    effort: str = ""  # with which conditions are chosen: `quick`, then `guess`, then `final`


@dataclass(frozen=True, eq=False, kw_only=True)
class Defect:
    number: int
    experiment: Experiment  # which proved it
    proof: Proof
    example: Symptom
    stage: str
    is_fused: bool  # it was found in a fused path, so the unfused ones do not have it
    parent: int | None = None  # the number of a defect in the same code, whose fix and conditions it shares
    conditions: Conditions = _UNSOUGHT
    confirmed: tuple[Symptom, ...] = ()  # its own test succeeded on these
    attributed: tuple[Symptom, ...] = ()  # these are taken to be its doing, so its conditions hold there too
    members: tuple[Symptom, ...] = ()  # the sweep's own failures that were looked into, and traced to it
    neighbourhood: Neighbourhood = field(default_factory=Neighbourhood)

    @property
    def is_unknown(self) -> bool:
        return self.proof.cause == "unknown"

    @cached_property
    def members_by_kind(self) -> dict[object, list[Symptom]]:
        kinds: dict[object, list[Symptom]] = {}
        for member in self.members:
            kinds.setdefault(member.kind, []).append(member)
        return kinds

    def applies(self, measurement: Measurement) -> bool:
        return self.conditions.hold_for(measurement)

    def reaches(self, symptom: Symptom) -> bool:
        """Whether it could be behind this symptom, wherever that was seen."""
        if self.example.fault or symptom.fault:
            return symptom.fault == self.example.fault or self.proof.takes_any_form
        is_of_one_sum = self.stage == "backward_sums" and self.proof.cause in _OF_ONE_SUM
        if is_of_one_sum and not symptom.recipe.grouping.spans_batch:
            return symptom.output in GRADIENT_SUMS  # dx has sums of its own
        return symptom.output in STAGES[self.stage] or self.proof.cause == "serial_summation"

    def could_cause(self, symptom: Symptom) -> bool:
        """Whether a symptom that no test confirms may be taken for one of its own."""
        return self.reaches(symptom) and (symptom.is_gross or not self.proof.is_overflow)

    def confirmed_in(self, symptom: Symptom, proof: Proof) -> "Defect":
        """With one more proof. Unless that is by a formula, it may show that the defect starts earlier."""
        stages = [self.stage, proof.stage] if proof.stage and not proof.formula else [self.stage]
        return replace(self, confirmed=(*self.confirmed, symptom), stage=min(stages, key=list(STAGES).index))

    def blamed_for(self, symptom: Symptom) -> "Defect":
        return replace(self, attributed=(*self.attributed, symptom))

    def with_member(self, symptom: Symptom) -> "Defect":
        return replace(self, members=(*self.members, symptom))


@dataclass(frozen=True)
class Defects:
    """In the order in which they were found."""

    by_number: dict[int, Defect] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Defect]:
        return iter(self.by_number.values())

    @property
    def next_number(self) -> int:
        return max(self.by_number, default=0) + 1

    def root_of(self, defect: Defect) -> Defect:
        return self.by_number[defect.parent or defect.number]

    def family_of(self, root: Defect) -> list[Defect]:
        return [defect for defect in self if root.number in (defect.number, defect.parent)]

    def touching(self, measurement: Measurement) -> list[Defect]:
        """Those whose conditions hold for a case."""
        return [defect for defect in self if defect.applies(measurement)]

    def reaching(self, symptom: Symptom) -> list[Defect]:
        """Those of them that could be behind this symptom."""
        return [defect for defect in self.touching(symptom.measurement) if defect.reaches(symptom)]

    def of_paths(self, are_fused: bool) -> "Defects":
        """A fused path is taken to have the defects of the unfused ones too."""
        return Defects({defect.number: defect for defect in self if are_fused or not defect.is_fused})

    def with_defect(self, defect: Defect) -> "Defects":
        """With one added, or in place of its earlier self. A parent's conditions pass to its children."""
        every = self.by_number | {defect.number: defect}
        for number, each in every.items():
            if each.parent and each.conditions != every[each.parent].conditions:
                every[number] = replace(each, conditions=every[each.parent].conditions)
        return Defects(every)

    def without(self, root: Defect) -> "Defects":
        return Defects({defect.number: defect for defect in self if defect not in self.family_of(root)})
