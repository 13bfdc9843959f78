"""How bad an error is. Every ranking is built on this; bnaudit.results.regression says when one has grown."""

import math
from collections.abc import Iterable
from typing import NamedTuple

LIMIT = 32.0
LIMIT_BITS = math.log2(LIMIT)
WRONG_SHARE = 0.01  # over the limit and off by this share of the output's size is `wrong`, not just `lossy`
MEASURED_VERDICTS = ("sound", "lossy", "wrong", "crashed")  # from best to worst
GRAVE_VERDICTS = ("wrong", "crashed")
VERDICT_RANKS = {verdict: rank for rank, verdict in enumerate(MEASURED_VERDICTS)}


class Severity(NamedTuple):
    """A sort key, where larger is worse: the verdict, then any fault, then the ratio.

    A fault comes before the ratio, since the ratio covers only finite elements and is 0 where all are NaN.
    """

    rank: int  # of the verdict in MEASURED_VERDICTS; -1 where nothing was measured
    fault: bool  # NaN or inf, a crash, or anything else that is not a matter of accuracy
    ratio: float

    @classmethod
    def of(cls, verdict: str, fault: object = False, ratio: float | None = None) -> "Severity":
        return cls(VERDICT_RANKS.get(verdict, -1), bool(fault) or verdict == "crashed", ratio or 0.0)

    @property
    def verdict(self) -> str:
        return MEASURED_VERDICTS[self.rank] if self.rank >= 0 else "unsupported"

    def ratio_up_to(self, top: float) -> float:
        """The severity as one number, for a plot or for arithmetic: a fault stands at the top."""
        return top if self.fault else min(self.ratio, top)


def worst_verdict(verdicts: Iterable[str]) -> str:
    """The worst of those that were measured. Declining every case is `unsupported`, and never a pass."""
    return max(
        (v for v in verdicts if v in VERDICT_RANKS), key=VERDICT_RANKS.__getitem__, default="unsupported"
    )


def is_visible(verdict: str, size_ulps: float) -> bool:
    """Whether there is an error that shows in the data's format: a lossy one must reach a whole ULP."""
    return size_ulps >= 1 if verdict == "lossy" else verdict in GRAVE_VERDICTS


def too_small_to_see(verdict: str, size_ulps: float) -> bool:
    return verdict == "lossy" and not is_visible(verdict, size_ulps)


def bits_lost(ratio: float | None) -> float:
    return math.log2(ratio) if ratio and ratio > 1 else 0.0
