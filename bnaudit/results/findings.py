"""A run's findings, and the check of its own reference."""

import math
from collections.abc import Sequence
from typing import Any

from bnaudit.results.measurement import Measurement, Target
from bnaudit.results.severity import LIMIT, Severity, bits_lost, too_small_to_see
from bnaudit.system.records import Record
from bnaudit.wording import counted


class Row(Record, frozen=True):
    """A failing channel or row that is short enough to print. Numbers are text, since some are NaN."""

    inputs: dict[str, tuple[str, ...]]
    got: tuple[str, ...]
    exact: tuple[str, ...]


class Reach(Record, frozen=True):
    """Whether real networks meet a defect."""

    workloads: tuple[str, ...] = ()  # in which it shows
    output: str = ""  # the worst there
    error: float | None = 0.0  # relative; None for NaN or a fault
    hidden_in: tuple[str, ...] = ()  # those that meet its conditions, and fail by another defect

    @classmethod
    def combined(cls, parts: Sequence["Reach"]) -> "Reach":
        worst = max(parts, key=lambda part: math.inf if part.error is None else part.error, default=cls())
        return worst.but(
            workloads=tuple(dict.fromkeys(name for part in parts for name in part.workloads)),
            hidden_in=tuple(dict.fromkeys(name for part in parts for name in part.hidden_in)),
        )


class Finding(Record, frozen=True):
    """One root cause in one path, dtype and params."""

    id: str  # F1 is R1's example, and so on. The rest follow, the most harmful first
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
    # Runs before version 3 lack the rest.
    row: Row | None = None  # of `smallest`
    pattern: str = ""  # which elements of `smallest` are off, and how, where the cause does not say
    largest: tuple[float, str] | None = None  # its largest finite error as a share of the output, and that
    reach: Reach | None = None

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


class SafeLimits(Record, frozen=True):
    """A region of n, |mean|/std and scale in which a path was sound, as runs before version 3 have."""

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


class SpotCheck(Record, frozen=True):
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
            f"the exact results were confirmed with mpmath "
            f"on {self.elements:,} values from {counted(self.cases, 'case')}"
        )
