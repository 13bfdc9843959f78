"""A faulty formula."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.formulas.steps import Steps
from bnaudit.floats.formats import Format
from bnaudit.results.declarations import Options

Name = tuple[str, str, Format | None]


@dataclass(frozen=True)
class Variant:
    """Its name is the same on any shape, though its steps may be for one."""

    cause: str
    stage: str
    words: str  # completes "a norm that ...". It may have {format}, and the {mode} and the {other}
    steps: Steps
    format: Format | None = None  # that it rounds to
    note: str = ""  # tells it from another with the same words, which is too fine a point for a title
    mechanism: str = ""  # shared by the forms that one defect may take; by default, its stage
    remedy: str = ""  # where the cause's own would advise what is already so
    needs_negative_weight: bool = False  # on others, what it predicts is another defect's
    witness: str = ""  # another output that it must predict too, or a second defect could pass for it
    is_rounding: bool = False  # a logic cause, by way of too few digits
    convention: Options = ()  # of bnaudit.kernel, by which a kernel may declare that it means this

    @property
    def name(self) -> Name:
        return self.words, self.note, self.format

    @property
    def key(self) -> tuple[str, str]:
        return self.cause, self.mechanism or self.stage

    def described(self, recipe: Recipe) -> str:
        words = self._filled(recipe, self._format_name)
        return f"{words} ({self.note})" if self.note else words

    def title(self, recipe: Recipe) -> str:
        """A rounding to the data's own 16 bits is one defect in fp16 and in bf16, so it has one title."""
        is_own = self.format == recipe.format and recipe.format.itemsize == 2
        return "It " + self._filled(recipe, "16 bits" if is_own else self._format_name)

    @property
    def _format_name(self) -> str:
        return self.format.name if self.format else ""

    def _filled(self, recipe: Recipe, format: str) -> str:
        mode, other = ("training", "eval") if recipe.training else ("eval", "training")
        return self.words.format(format=format, mode=mode, other=other)


def variants_of(cause: str, stage: str, **shared: Any) -> Callable[..., Variant]:
    """A maker of variants from their words and the steps that they change."""
    return lambda words, **changes: Variant(cause, stage, words, Steps(**changes), **shared)
