"""A group of measurements as one cell of a table or a heat map."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from bnaudit.norms.outputs import EVERY, in_order
from bnaudit.report.palette import SHARE_EDGES
from bnaudit.results import LIMIT, Finding, Measurement, Tally, bits_lost
from bnaudit.results.severity import Severity

EVERY_OUTPUT = "all"
TOP_BITS = 24  # every plot's scale of ratios ends at this power of two


@dataclass(frozen=True)
class Cell:
    verdict: str
    ratio: float | None
    share: float  # the largest error, as a share of the output's size
    non_finite: bool

    @classmethod
    def of(cls, tally: Tally | None) -> "Cell | None":
        """The cell for a tally, or None where nothing was measured."""
        if tally is None or tally.worst is None:
            return None
        return cls(tally.verdict, tally.worst_ratio, tally.share, bool(tally.non_finite))

    @classmethod
    def over(cls, measurements: Sequence[Measurement], output: str = EVERY_OUTPUT) -> "Cell | None":
        return cls.of(Tally.of(measurements, EVERY if output == EVERY_OUTPUT else [output]))

    @classmethod
    def found(cls, finding: Finding) -> "Cell":
        cell = cls.over([finding.worst], finding.worst_output or EVERY_OUTPUT)
        assert cell
        return cell

    @property
    def severity(self) -> Severity:
        is_other_fault = self.verdict == "wrong" and (self.ratio or 0) <= LIMIT
        return Severity.of(self.verdict, self.non_finite or is_other_fault, self.ratio)

    @property
    def has_figure(self) -> bool:
        """Whether to show a size. It would make a crash, a NaN or another fault look mild."""
        return not self.severity.fault

    @property
    def height(self) -> float:
        """Its place on a plot's scale, which is log2 of the ratio."""
        return bits_lost(self.severity.ratio_up_to(2.0**TOP_BITS))

    @property
    def level(self) -> int:
        if self.verdict == "sound":
            return 0
        return 1 + (bisect_left(SHARE_EDGES, self.share) if self.has_figure else len(SHARE_EDGES))

    @property
    def sort_key(self) -> float:
        """The severity as one number, for sorting a table in the browser. The logarithm stays under 1,000."""
        size = math.log2(1 + self.share * 2**53)
        return self.severity.rank * 10_000 + self.severity.fault * 1000 + round(size, 2)

    def label(self) -> str:
        if not self.has_figure:
            return "crash" if self.verdict == "crashed" else "NaN" if self.non_finite else "failed"
        if self.verdict == "sound" or not 1e-4 <= self.share <= 1:
            return "ok" if self.verdict == "sound" else ">100%" if self.share > 1 else "<0.01%"
        return f"{self.share:.0%}" if self.share >= 0.0095 else f"{100 * self.share:.1g}%"


def outputs_in(measurements: Sequence[Measurement]) -> list[str]:
    return list(in_order(name for m in measurements for name in m.outputs))
