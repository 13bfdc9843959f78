"""A faulty formula."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bnaudit.diagnose.formulas.steps import Steps
from bnaudit.floats.formats import Format

Name = tuple[str, str, Format | None]


@dataclass(frozen=True)
class Variant:
    """Its name is the same on any shape, though its steps may be for one."""

    cause: str
    stage: str
    words: str  # completes "a norm that ...". Any {format} is filled in when it is described
    steps: Steps
    format: Format | None = None  # that it rounds to
    note: str = ""  # tells it from another with the same words, which is too fine a point for a title
    mechanism: str = ""  # shared by the forms that one defect may take; by default, its stage
    remedy: str = ""  # where the cause's own would advise what is already so
    needs_negative_weight: bool = False  # on others, what it predicts is another defect's
    witness: str = ""  # another output that it must predict too, or a second defect could pass for it
    is_rounding: bool = False  # a logic cause, by way of too few digits
    convention: str = ""  # by which a kernel may declare that it means this

    @property
    def name(self) -> Name:
        return self.words, self.note, self.format

    @property
    def key(self) -> tuple[str, str]:
        return self.cause, self.mechanism or self.stage

    def described(self) -> str:
        words = self.words.format(format=self.format and self.format.name)
        return f"{words} ({self.note})" if self.note else words

    def title(self, data: Format) -> str:
        """A rounding to the data's own 16 bits is one defect in fp16 and in bf16, so it has one title."""
        is_own = self.format == data and data.itemsize == 2
        return "It " + self.words.format(format="16 bits" if is_own else self.format and self.format.name)


def variants_of(cause: str, stage: str, **shared: Any) -> Callable[..., Variant]:
    """A maker of variants from their words and the steps that they change."""
    return lambda words, **changes: Variant(cause, stage, words, Steps(**changes), **shared)
