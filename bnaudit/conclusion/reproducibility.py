"""Whether a path's bits stay the same from call to call, and from batch to batch."""

from collections.abc import Sequence
from typing import NamedTuple

from bnaudit.cases.calls import SAME_CALL, SMALLER_BATCHES
from bnaudit.results import Measurement
from bnaudit.results.measurement import PROMISES

_FOLLOW_UPS = {"deterministic": SAME_CALL, "batch_invariant": SMALLER_BATCHES}


class Reproducibility(NamedTuple):
    """Each is None where no case could tell."""

    deterministic: bool | None
    batch_invariant: bool | None

    @classmethod
    def of(cls, measurements: Sequence[Measurement]) -> "Reproducibility":
        tried = {m.recipe.follow_up for m in measurements if m.outputs and not m.skipped_follow_up}
        facts = dict[str, bool | None]()
        for name, (held, _) in PROMISES.items():
            is_refuted = not all(getattr(m, held) for m in measurements)
            facts[name] = False if is_refuted else True if _FOLLOW_UPS[name] in tried else None
        return cls(**facts)
