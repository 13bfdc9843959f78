"""The limits that a user sets on an error, and the outputs and ranges that they apply to."""

import math
from collections.abc import Container
from numbers import Real

from bnaudit.cases.recipe import COUNTED_RANGES, RANGES
from bnaudit.errors import InputError, choose
from bnaudit.norms.outputs import EVERY, choose_outputs
from bnaudit.results.measurement import Measurement, OutputError
from bnaudit.results.severity import LIMIT, Severity
from bnaudit.system.records import Record
from bnaudit.wording import joined

SOUND_BY_RATIO = "sound by the ratio, which allows for cancellation where an answer is near zero"


def _is_a_limit(value: object) -> bool:
    return value is None or (isinstance(value, Real) and 0 <= float(value) < math.inf)


class Strictness(Record, frozen=True, kw_only=True):
    limit: float | None = LIMIT  # on the ratio. None where the user gave only the next
    max_ulp: float | None = None  # on each element, at its exact value
    named_outputs: tuple[str, ...] = ()  # each must be measured, and no other is judged
    named_ranges: tuple[str, ...] = ()  # likewise
    names_paths: bool = False  # so each must run, where a bare sweep passes over those that cannot
    require_all: bool = False

    def __post_init__(self) -> None:
        if not _is_a_limit(self.max_ulp):
            raise InputError(f"the limit in ULPs must be finite, and 0 or more, not {self.max_ulp!r}")
        if not _is_a_limit(self.limit):
            raise InputError(f"the limit must be a finite ratio of 0 or more, not {self.limit!r}")
        choose_outputs(self.named_outputs)
        choose("range", self.named_ranges, RANGES)

    @classmethod
    def of(
        cls,
        limit: float | None = None,
        output: object = None,
        range: object = None,
        *,
        max_ulp: float | None = None,
        names_paths: bool = False,
        require_all: bool = False,
    ) -> "Strictness":
        if limit is None:
            limit = LIMIT if max_ulp is None else None
        return cls(
            limit=limit,
            max_ulp=max_ulp,
            named_outputs=choose_outputs(output),
            named_ranges=choose("range", range, RANGES) if range else (),
            names_paths=names_paths,
            require_all=bool(require_all),
        )

    @property
    def outputs(self) -> Container[str]:
        return self.named_outputs or EVERY

    @property
    def ranges(self) -> tuple[str, ...]:
        return self.named_ranges or COUNTED_RANGES

    @property
    def has_usual_limit(self) -> bool:
        return (self.limit, self.max_ulp) == (LIMIT, None)

    def is_over_ratio(self, error: OutputError) -> bool:
        return self.limit is not None and error.ratio > self.limit

    def is_over_ulps(self, error: OutputError) -> bool:
        return self.max_ulp is not None and error.max_ulp > self.max_ulp

    def rejects(self, error: OutputError) -> bool:
        return bool(error.fault) or self.is_over_ratio(error) or self.is_over_ulps(error)

    def errors_in(self, m: Measurement) -> dict[str, OutputError]:
        return {name: error for name, error in m.outputs.items() if name in self.outputs}

    def rejects_call(self, m: Measurement) -> bool:
        if m.exceeds(math.inf if self.limit is None else self.limit, self.outputs):
            return True
        return self.max_ulp is not None and any(map(self.is_over_ulps, self.errors_in(m).values()))

    def severity(self, m: Measurement) -> Severity:
        """A sort key, in the unit of the user's limit."""
        own = m.severity_in(self.outputs)
        if self.limit is not None:
            return own
        return Severity(
            0, own.fault, max((error.max_ulp for error in self.errors_in(m).values()), default=0.0)
        )

    def describe_limits(self) -> str:
        limits = {"a ratio of {:g}": self.limit, "{:g} ULPs": self.max_ulp}
        return joined([form.format(limit) for form, limit in limits.items() if limit is not None])
