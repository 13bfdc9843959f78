"""A group of measurements as one cell of a table or a heat map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bnaudit.outputs import OUTPUT_NAMES
from bnaudit.report.palette import HEAT_EDGES, heat
from bnaudit.results import LIMIT, Finding, Measurement, Tally, bits_lost
from bnaudit.results.severity import Severity, too_small_to_see

EVERY_OUTPUT = "all"
TOP_BITS = 24  # every plot's scale ends here: all that an fp32 accumulator has


@dataclass(frozen=True)
class Cell:
    verdict: str
    ratio: float | None
    size_ulps: float
    non_finite: bool

    @classmethod
    def of(cls, tally: Tally | None) -> "Cell | None":
        """The cell for a tally, or None where nothing was measured."""
        if tally is None or not tally.cases:
            return None
        return cls(tally.verdict, tally.worst_ratio, tally.size_ulps, bool(tally.non_finite))

    @classmethod
    def over(cls, measurements: Sequence[Measurement], output: str = EVERY_OUTPUT) -> "Cell | None":
        return cls.of(Tally.of(measurements, OUTPUT_NAMES if output == EVERY_OUTPUT else [output]))

    @classmethod
    def found(cls, finding: Finding) -> "Cell":
        error = finding.worst.outputs.get(finding.worst_output)
        if error is None:
            return cls(finding.verdict, None, 0.0, non_finite=False)
        return cls(error.verdict, error.ratio, error.size_ulps, bool(error.non_finite))

    @property
    def bits(self) -> float:
        return bits_lost(self.ratio)

    @property
    def too_small_to_see(self) -> bool:
        return too_small_to_see(self.verdict, self.size_ulps)

    @property
    def severity(self) -> Severity:
        is_other_fault = self.verdict == "wrong" and (self.ratio or 0) <= LIMIT
        return Severity.of(self.verdict, self.non_finite or is_other_fault, self.ratio)

    @property
    def has_figure(self) -> bool:
        """Whether to show bits. They would make a crash, a NaN or another fault look mild."""
        return not self.severity.fault

    @property
    def height(self) -> float:
        """Its place on a plot's scale of bits."""
        return bits_lost(self.severity.ratio_up_to(2.0**TOP_BITS))

    @property
    def level(self) -> int:
        return heat(self.bits) if self.has_figure else len(HEAT_EDGES)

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
        """The severity as one number, for sorting a table in the browser. Bits stay under 1,000."""
        return self.severity.rank * 10_000 + self.severity.fault * 1000 + round(self.bits, 1)

    def figure(self, decimals: int = 1) -> str:
        """The bits, rounded up, so that only a sound loss reads as 5."""
        return f"{math.ceil(self.bits * 10**decimals) / 10**decimals:.{decimals}f}"

    def label(self, decimals: int = 0) -> str:
        """All that the colour says, and the verdict."""
        if not self.has_figure:
            return "crash" if self.verdict == "crashed" else "NaN" if self.non_finite else "fault"
        figure = self.figure(decimals)
        return f"({figure})" if self.too_small_to_see else f"{figure}!" if self.verdict == "wrong" else figure


def outputs_in(measurements: Sequence[Measurement]) -> list[str]:
    seen = set().union(*(m.outputs for m in measurements))
    return [name for name in OUTPUT_NAMES if name in seen]
