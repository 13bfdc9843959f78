"""One thing that is wrong in one measurement."""

from dataclasses import dataclass

from bnaudit.outputs import OUTPUTS
from bnaudit.recipe import Recipe
from bnaudit.results import LIMIT, Measurement, OutputError, Severity
from bnaudit.wording import times

GROSS = 2.0**22  # an error as large as the answer has about this ratio in fp32; larger ones tell no more
_AS_BAD, _GONE = 64, 16


def capped_ratio(error: OutputError | None) -> float:
    """An error as one number that experiments can divide and compare. NaN and other faults are GROSS."""
    return 0.0 if error is None else error.severity.ratio_up_to(GROSS)


@dataclass(frozen=True, eq=False)
class Symptom:
    measurement: Measurement
    output: str  # empty for a crash, or a fault of the whole call

    @classmethod
    def all_in(cls, m: Measurement) -> list["Symptom"]:
        whole_call = [""] if m.verdict == "crashed" or m.fault else []
        return [cls(m, name) for name in (*whole_call, *(n for n, e in m.outputs.items() if e.exceeds()))]

    @property
    def recipe(self) -> Recipe:
        return self.measurement.recipe

    @property
    def error(self) -> OutputError:
        return self.measurement.outputs[self.output]

    @property
    def fault(self) -> str:
        """What is wrong, if it is not a matter of accuracy."""
        if not self.output:
            return self.measurement.fault or "crashed"
        return "" if self.error.fault == "non_finite" else self.error.fault

    @property
    def severity(self) -> Severity:
        return self.error.severity if self.output else Severity.of(self.measurement.verdict, fault=True)

    @property
    def capped_ratio(self) -> float:
        return self.severity.ratio_up_to(GROSS)

    @property
    def is_wrong(self) -> bool:
        return not self.output or self.error.verdict == "wrong"

    @property
    def is_visible(self) -> bool:
        return not self.output or self.error.is_visible

    @property
    def share(self) -> float:
        """The error as a share of the output's size, roughly."""
        return 1.0 if self.error.fault else self.error.size_ulps * 1.5 * self.recipe.format.unit_roundoff

    @property
    def step(self) -> int:
        """Where its output comes in the order of computing. A fault of the whole call comes first."""
        return OUTPUTS[self.output].step if self.output else -1

    def seen_in(self, m: Measurement | None) -> "Symptom | None":
        """The same kind of trouble in another measurement, however slight."""
        found = (
            (s for s in Symptom.all_in(m) if (s.output, s.fault) == (self.output, self.fault))
            if m
            else iter(())
        )
        return next(found, None)

    def as_bad_in(self, m: Measurement | None) -> "Symptom | None":
        """The same trouble at much the same size, since a far smaller error may have another cause."""
        seen = self.seen_in(m)
        floor = min(self.capped_ratio, max(self.capped_ratio / _AS_BAD, 2 * LIMIT))
        return seen if seen and seen.capped_ratio >= floor and seen.is_wrong >= self.is_wrong else None

    def is_gone_in(self, m: Measurement | None) -> bool:
        if m is None or not m.outputs or (self.output and self.output not in m.outputs):
            return False
        seen = self.seen_in(m)
        return seen is None or seen.capped_ratio <= self.capped_ratio / _GONE

    def describe(self) -> str:
        if self.error.fault:
            return f"{self.output} is NaN or inf"
        return f"{self.output} is off by {times(self.error.ratio)} what rounding explains"
