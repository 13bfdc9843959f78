"""A faulty formula."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bnaudit.diagnose.formula import Steps


@dataclass(frozen=True)
class Variant:
    """Its words name it on any shape, though its steps may be for one."""

    cause: str
    stage: str
    words: str  # completes "a batch norm that ..."
    steps: Steps
    mechanism: str = ""  # shared by the forms that one defect may take; by default, its stage
    remedy: str = ""  # where the cause's own would advise what is already so
    needs_negative_weight: bool = False  # on others, what it predicts is another defect's
    witness: str = ""  # another output that it must predict too, or a second defect could pass for it
    is_rounding: bool = False  # a logic cause, by way of too few digits

    @property
    def key(self) -> tuple[str, str]:
        return self.cause, self.mechanism or self.stage


def variants_of(cause: str, stage: str, **shared: Any) -> Callable[..., Variant]:
    """A maker of variants from their words and the steps that they change."""
    return lambda words, **changes: Variant(cause, stage, words, Steps(**changes), **shared)
