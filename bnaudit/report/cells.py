"""A group of measurements as one cell of a table or a heat map."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from bnaudit.floats.formats import Format
from bnaudit.norms.outputs import OUTPUT_NAMES
from bnaudit.report.palette import SHARE_EDGES
from bnaudit.results import LIMIT, Finding, Measurement, Tally, bits_lost
from bnaudit.results.severity import Severity, too_small_to_see
from bnaudit.wording import compact

EVERY_OUTPUT = "all"
TOP_BITS = 24  # every plot's scale of ratios ends at this power of two


@dataclass(frozen=True)
class Cell:
    verdict: str
    ratio: float | None
    size_ulps: float
    non_finite: bool
    format: Format

    @classmethod
    def of(cls, tally: Tally | None) -> "Cell | None":
        """The cell for a tally, or None where nothing was measured."""
        if tally is None or tally.worst is None:
            return None
        fmt = tally.worst.recipe.format
        return cls(tally.verdict, tally.worst_ratio, tally.size_ulps, bool(tally.non_finite), fmt)

    @classmethod
    def over(cls, measurements: Sequence[Measurement], output: str = EVERY_OUTPUT) -> "Cell | None":
        return cls.of(Tally.of(measurements, OUTPUT_NAMES if output == EVERY_OUTPUT else [output]))

    @classmethod
    def found(cls, finding: Finding) -> "Cell":
        error, fmt = finding.worst.outputs.get(finding.worst_output), finding.worst.recipe.format
        if error is None:
            return cls(finding.verdict, None, 0.0, False, fmt)
        return cls(error.verdict, error.ratio, error.size_ulps, bool(error.non_finite), fmt)

    @property
    def too_small_to_see(self) -> bool:
        return too_small_to_see(self.verdict, self.size_ulps)

    @property
    def severity(self) -> Severity:
        is_other_fault = self.verdict == "wrong" and (self.ratio or 0) <= LIMIT
        return Severity.of(self.verdict, self.non_finite or is_other_fault, self.ratio)

    @property
    def has_figure(self) -> bool:
        """Whether to show a size. It would make a crash, a NaN or another fault look mild."""
        return not self.severity.fault

    @property
    def share(self) -> float:
        """The least that the error can be, as a share of the output's size. It may be twice that."""
        return self.size_ulps * self.format.unit_roundoff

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
    def css(self) -> str:
        return "faint" if self.too_small_to_see else f"h{self.level}"

    @property
    def fill(self) -> str:
        """Its background in the palette, for where there is no style sheet. `ink` is its text's colour."""
        return "panel" if self.too_small_to_see else f"heat{self.level}"

    @property
    def ink(self) -> str:
        return "paper" if self.fill in ("heat4", "heat5") else "ink"

    @property
    def sort_key(self) -> float:
        """The severity as one number, for sorting a table in the browser. The logarithm stays under 1,000."""
        size = math.log2(1 + self.share * 2**53)
        return self.severity.rank * 10_000 + self.severity.fault * 1000 + round(size, 2)

    def label(self) -> str:
        """The error in ULPs at the output's size. Past that size, a count of them would mean nothing."""
        if not self.has_figure:
            return "crash" if self.verdict == "crashed" else "NaN" if self.non_finite else "fault"
        if self.verdict == "sound" or self.share > 1:
            return "ok" if self.verdict == "sound" else ">100%"
        return ("<1" if self.size_ulps < 1 else compact(self.size_ulps)) + (
            "!" if self.verdict == "wrong" else ""
        )

    def describe(self) -> str:
        """The label in words."""
        if self.verdict == "crashed":
            return "no answer"
        if not self.has_figure:
            return "NaN or inf for a finite answer" if self.non_finite else "a fault, not a rounding error"
        if self.verdict == "sound" or self.share > 1:
            return "sound" if self.verdict == "sound" else "off by more than the output's size"
        if self.size_ulps < 1:
            return "off by under 1 ULP" + (", too small to see" if self.too_small_to_see else "")
        return f"off by {compact(self.size_ulps)} ULP"


def outputs_in(measurements: Sequence[Measurement]) -> list[str]:
    seen = set().union(*(m.outputs for m in measurements))
    return [name for name in OUTPUT_NAMES if name in seen]
