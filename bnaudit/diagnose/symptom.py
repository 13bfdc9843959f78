"""One thing that is wrong in one measurement."""

from dataclasses import dataclass
from functools import cached_property

from bnaudit.cases.recipe import Recipe
from bnaudit.norms.outputs import GRADIENT_SUMS, MEANS, OUTPUTS, VARIANCES
from bnaudit.results import LIMIT, Measurement, OutputError, Severity
from bnaudit.results.call_facts import Facts, facts_of
from bnaudit.wording import times

GROSS = 2.0**22  # an error as large as the answer has about this ratio in fp32; larger ones tell no more
GROSS_SHARE = 0.04  # of an output's size: more than a few roundings to any format can add up to
CLEAR = 8 * LIMIT  # a ratio that other values of the same kind would not bring under the limit
ALIKE = 64  # one defect's ratios differ up to so many times between outputs, and between similar inputs
_HUGE = 1 << 22  # elements
REMOVED = 16  # an error that a change cuts so many times is one that the change removed


def capped_ratio(error: OutputError | None) -> float:
    """An error as one number that experiments can divide and compare. NaN and other faults are GROSS."""
    return 0.0 if error is None else error.severity.ratio_up_to(GROSS)


@dataclass(frozen=True, eq=False)
class Symptom:
    measurement: Measurement
    output: str  # empty for a crash, or a fault of the whole call

    @classmethod
    def all_in(cls, m: Measurement) -> list["Symptom"]:
        """In the order of computing."""
        whole_call = [""] if m.verdict == "crashed" or m.fault else []
        names = sorted(
            (n for n, e in m.outputs.items() if e.exceeds()),
            key=lambda n: OUTPUTS[n].step if n in OUTPUTS else 0,
        )
        return [cls(m, name) for name in (*whole_call, *names)]

    @property
    def recipe(self) -> Recipe:
        return self.measurement.recipe

    @property
    def error(self) -> OutputError:
        return self.measurement.outputs[self.output]

    @property
    def index(self) -> tuple[int, ...]:
        return self.measurement.index_in(self.output)

    @property
    def fault(self) -> str:
        """What is wrong, if it is not a matter of accuracy."""
        if not self.output:
            return self.measurement.fault or "crashed"
        return "" if self.error.fault == "non_finite" else self.error.fault

    @property
    def is_non_finite(self) -> bool:
        return bool(self.output and self.error.non_finite)

    @property
    def is_huge(self) -> bool:
        return self.recipe.distinct > 0 and self.recipe.elements > _HUGE and not self.measurement.fatal

    @property
    def is_costly(self) -> bool:
        """Whether each further call like it would cost a worker's life, or many seconds."""
        return self.measurement.fatal or self.is_huge

    @property
    def severity(self) -> Severity:
        return self.error.severity if self.output else Severity.of(self.measurement.verdict, fault=True)

    @cached_property
    def capped_ratio(self) -> float:
        return capped_ratio(self.error) if self.output else GROSS

    @property
    def is_wrong(self) -> bool:
        return not self.output or self.error.verdict == "wrong"

    @property
    def is_visible(self) -> bool:
        return not self.output or self.error.is_visible

    @property
    def share(self) -> float:
        """The error as a share of the output's size, roughly."""
        if not self.output or self.error.fault:
            return 1.0
        return self.error.size_ulps * 1.5 * self.recipe.format.unit_roundoff

    @property
    def is_gross(self) -> bool:
        return self.share > GROSS_SHARE and self.capped_ratio > CLEAR

    def seen_in(self, m: Measurement | None) -> "Symptom | None":
        """The same kind of trouble in another measurement, however slight."""
        if m is None or not (m.exceeds(outputs=()) if not self.output else self.output in m.outputs):
            return None
        other = Symptom(m, self.output)
        return other if (not self.output or other.error.exceeds()) and other.fault == self.fault else None

    def as_bad_in(self, m: Measurement | None) -> "Symptom | None":
        """The same trouble at much the same size, since a far smaller error may have another cause."""
        seen = self.seen_in(m)
        floor = min(self.capped_ratio, max(self.capped_ratio / ALIKE, 2 * LIMIT))
        is_alike = seen and seen.is_wrong >= self.is_wrong and seen.is_non_finite >= self.is_non_finite
        return seen if seen and is_alike and seen.capped_ratio >= floor else None

    def is_gone_in(self, m: Measurement | None) -> bool:
        if m is None or not m.outputs or (self.output and self.output not in m.outputs):
            return False
        seen = self.seen_in(m)
        return seen is None or seen.capped_ratio <= self.capped_ratio / REMOVED

    @cached_property
    def kind(self) -> tuple[object, ...]:
        """Symptoms of one kind differ only in their input and their size."""
        family = next((own for own in (MEANS, VARIANCES, GRADIENT_SUMS) if self.output in own), self.output)
        return self.measurement.target, family, self.fault, self.is_non_finite

    @property
    def facts(self) -> Facts:
        return facts_of(self.recipe, self.measurement.threads)

    def describe(self) -> str:
        if self.error.fault:
            return f"{self.output} is NaN or inf"
        return f"{self.output} is off by {times(self.error.ratio)} what rounding explains"
