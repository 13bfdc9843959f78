"""What a sweep concludes from its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnaudit.recipe import PLAIN_SHAPE, Recipe
from bnaudit.results.measurement import Measurement, Target
from bnaudit.results.severity import LIMIT, Severity, bits_lost, too_small_to_see
from bnaudit.wording import counted

_SMALLEST_N = Recipe(shape=PLAIN_SHAPE).n  # at which limits are sought


@dataclass(frozen=True)
class Finding:
    """One root cause in one path, dtype and params."""

    id: str  # F1 is the most harmful
    cause: str
    title: str  # the cause in plain words
    evidence: str
    remedy: str
    output: str  # the output that shows it in `smallest`; empty for a fault of the whole call
    worst: Measurement
    worst_output: str
    smallest: Measurement
    ranges: tuple[str, ...]  # where it was seen, narrowest first
    cases: int  # how many failing cases it accounts for
    repro: str = ""  # the script's path, relative to the run's folder
    script: str = ""  # and its text
    harmful_from: str = ""  # the narrowest range in which it is as bad as its verdict says

    @property
    def target(self) -> Target:
        return self.worst.target

    @property
    def path(self) -> str:
        return self.target.path

    @property
    def dtype(self) -> str:
        return self.target.dtype

    @property
    def params(self) -> str:
        return self.target.params

    @property
    def data_file(self) -> str:
        """Where its script's inputs are, if they are too many to spell out."""
        return self.repro.removesuffix(".py") + ".npz"

    @property
    def verdict(self) -> str:
        error = self.worst.outputs.get(self.worst_output)
        return error.verdict if error else self.worst.verdict

    @property
    def ratio(self) -> float | None:
        error = self.worst.outputs.get(self.worst_output)
        # Beside a fault, a ratio under the limit is that of the other elements, or of none.
        return error.ratio if error and not (error.fault and error.ratio <= LIMIT) else None

    @property
    def visible(self) -> bool:
        """Whether it shows: false for a loss under one ULP of the data's format, at the output's size."""
        error = self.worst.outputs.get(self.worst_output)
        return error is None or not too_small_to_see(error.verdict, error.size_ulps)

    @property
    def harm(self) -> tuple[bool, int, bool, float]:
        """The order of a run's findings, where larger is worse.

        It differs from Severity in asking what a user would suffer: an error that shows, and does so on
        ordinary inputs, leads. NaN gets no lead, since it raises its own alarm and a finite error does not.
        """
        error = self.worst.outputs.get(self.worst_output)
        is_ordinary = (self.harmful_from or self.ranges[0]) in ("narrow", "typical")
        return (
            self.visible,
            Severity.of(self.verdict).rank,
            is_ordinary,
            bits_lost(error.ratio if error else None),
        )

    def summary(self) -> dict[str, Any]:
        """The entry in `--json`."""
        return {
            "id": self.id,
            **self.target._asdict(),
            **{
                key: getattr(self, key)
                for key in ("output", "cause", "verdict", "evidence", "remedy", "cases")
            },
            "worst_ratio": self.ratio,
            "ranges": list(self.ranges),
            "visible": self.visible,
            "smallest_input": self.smallest.recipe.describe(),
            "worst_input": self.worst.recipe.describe(),
            "repro": self.repro,
        }

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "worst": self.worst.to_json(), "smallest": self.smallest.to_json()}


@dataclass(frozen=True)
class SafeLimits:
    """A region of n, |mean|/std and scale in which a path was sound, and no case of the run failed."""

    path: str
    dtype: str
    params: str
    n: int | None = None  # None throughout: there is no such region, or none was measured
    offset: int | None = None
    min_scale: int | None = None  # exponents of two
    max_scale: int | None = None
    unbounded: tuple[str, ...] = ()  # the fields above for which the largest value tried was still sound
    unmeasured: tuple[str, ...] = ()  # and those for which the path declined to go further
    contiguous_running: bool = False  # the region is only for contiguous running statistics
    terms: int | None = None  # in the gradient of one parameter; for batch norm that is n

    @property
    def target(self) -> Target:
        return Target(self.path, self.dtype, self.params)

    def contains(self, recipe: Recipe) -> bool:
        if self.n is None or self.offset is None or self.min_scale is None or self.max_scale is None:
            return False
        if self.contiguous_running and recipe.strides.running != "contiguous":
            return False
        return (
            recipe.n <= self.n
            and recipe.terms <= (self.terms or recipe.terms)
            and recipe.offset <= self.offset
            and self.min_scale <= recipe.scale <= self.max_scale
        )

    def without(self, failure: Recipe) -> "SafeLimits":
        """The limits, drawn in along one axis so as to leave out a failing input."""
        if not self.contains(failure):
            return self
        if failure.offset:
            axis, limit = "offset", _power_of_two_below(failure.offset)
        elif failure.scale:
            axis, limit = (
                ("max_scale", failure.scale - 1) if failure.scale > 0 else ("min_scale", failure.scale + 1)
            )
        elif self.terms and failure.terms > max(failure.n, _SMALLEST_N):
            axis, limit = "terms", _power_of_two_below(failure.terms)
        elif failure.n > _SMALLEST_N:
            axis, limit = "n", max(_power_of_two_below(failure.n), _SMALLEST_N)
        else:
            return SafeLimits(*self.target)
        changes: dict[str, Any] = {axis: limit}
        unbounded, unmeasured = (
            tuple(a for a in axes if a != axis) for axes in (self.unbounded, self.unmeasured)
        )
        return replace(self, **changes, unbounded=unbounded, unmeasured=unmeasured)

    def describe(self) -> str:
        if self.n is None and self.unmeasured:
            return "not measured: it declines the inputs on which limits are sought"
        if self.n is None:
            return "no safe region: it fails on some small, centred input of unit scale"

        def shown(axis: str) -> str:
            remark = (
                " (the most tried)"
                if axis in self.unbounded
                else " (it declines more)" * (axis in self.unmeasured)
            )
            return f"{getattr(self, axis):,}{remark}"

        magnitudes = f"magnitudes 2^{self.min_scale} to 2^{self.max_scale}"
        proviso = ", with contiguous running statistics" * self.contiguous_running
        terms = f"{shown('terms')} terms in a parameter's gradient, " if self.terms else ""
        return f"sound up to n = {shown('n')}, {terms}|mean|/std = {shown('offset')}, {magnitudes}{proviso}"


def _power_of_two_below(value: int) -> int:
    return 1 << (value - 1).bit_length() >> 1


@dataclass(frozen=True)
class SpotCheck:
    """The scorer's own reference against mpmath."""

    cases: int = 0
    elements: int = 0
    worst_share: float = 0.0  # the largest disagreement, as a share of the allowance

    @classmethod
    def combined(cls, checks: Sequence["SpotCheck"]) -> "SpotCheck":
        worst = max((check.worst_share for check in checks), default=0.0)
        return cls(sum(check.cases for check in checks), sum(check.elements for check in checks), worst)

    def describe(self) -> str:
        return (
            f"the reference agrees with mpmath to {self.worst_share:.1e} of the allowance "
            f"on {self.elements:,} values from {counted(self.cases, 'case')}"
        )
