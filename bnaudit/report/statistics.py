"""The plain error figures of one output, over many cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest

from bnaudit.report.cells import outputs_in
from bnaudit.results import ULP_BIN_EDGES, Measurement, OutputError
from bnaudit.wording import compact

PERCENTILES = (50, 90, 99, 99.9)
_SHOWN_EDGES = (0.5, 1, 2, 4, 16, 64, 256, 4096, 65536, 2**20, math.inf)
_SHOWN_BINS = tuple(pairwise((0, *(ULP_BIN_EDGES.index(edge) + 1 for edge in _SHOWN_EDGES))))
BIN_LABELS = ("≤½", *(f"≤{compact(edge)}" for edge in _SHOWN_EDGES[1:-1]), "more")


@dataclass(frozen=True)
class ErrorStatistics:
    """One output's errors over many cases. Each weighs the same, or large tensors would drown the rest."""

    errors: Sequence[OutputError]
    shares: Sequence[float]  # over ULP_BIN_EDGES; empty where no element was finite

    @classmethod
    def of(cls, errors: Sequence[OutputError]) -> "ErrorStatistics":
        histograms = [[count / total for count in e.histogram] for e in errors if (total := sum(e.histogram))]
        bins = zip_longest(*histograms, fillvalue=0.0)
        return cls(errors, [math.fsum(shares) / len(histograms) for shares in bins])

    @property
    def histogram(self) -> list[float]:
        """The shares in the bins of BIN_LABELS."""
        return [math.fsum(self.shares[start:stop]) for start, stop in _SHOWN_BINS]

    def percentile(self, percent: float) -> float | None:
        """An upper bound in ULPs: the edge of its bin, or the largest error if that is less."""
        for edge, below in zip(ULP_BIN_EDGES, accumulate(self.shares), strict=False):
            if below >= percent / 100 - 1e-12:
                return min(edge, self.largest("max_ulp") or 0.0)
        return None

    def figures(self) -> list[float | None]:
        """A row of the report's table."""
        return [
            *(self.percentile(percent) for percent in PERCENTILES),
            self.largest("max_ulp"),
            self.rms("rms_ulp"),
            self.mean("bias_ulp"),
            self.largest("max_abs"),
            self.rms("rms_abs"),
            self.largest("max_rel"),
            self.rms("rms_rel"),
            *(self.total(count) for count in ("non_finite", "overflowed", "ill_conditioned")),
        ]

    def largest(self, figure: str) -> float | None:
        return max(self._finite(figure), default=None)

    def mean(self, figure: str) -> float | None:
        values = self._finite(figure)
        return sum(value / len(values) for value in values) if values else None

    def rms(self, figure: str) -> float | None:
        values = self._finite(figure)
        return math.hypot(*(value / math.sqrt(len(values)) for value in values)) if values else None

    def total(self, count: str) -> int:
        return sum(getattr(error, count) for error in self.errors)

    def _finite(self, figure: str) -> list[float]:
        return [getattr(error, figure) for error in self.errors if error.histogram]


def error_statistics(measurements: Sequence[Measurement]) -> dict[str, ErrorStatistics]:
    return {
        output: ErrorStatistics.of([m.outputs[output] for m in measurements if output in m.outputs])
        for output in outputs_in(measurements)
    }
