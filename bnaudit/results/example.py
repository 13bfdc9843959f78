"""What a kernel's example allows of a case."""

import math
from collections.abc import Iterator

from bnaudit.cases.calls import EMPTY_BATCH, NON_FINITE, RESIZING, SMALLER_BATCHES
from bnaudit.cases.recipe import SHARING_STRIDES, Recipe
from bnaudit.norms.ops import OPS, split
from bnaudit.system.records import Record
from bnaudit.wording import joined

MOST_ELEMENTS = 1 << 19  # but in the example's own shape. A bound costs far more than a formula's
_FEW = 4  # times the size of the axes that are fixed


class Example(Record, frozen=True, kw_only=True):
    shape: tuple[int, ...]  # of x
    steps: tuple[int, ...]  # what the size of each axis must be a multiple of; 0 where it is fixed
    dtype: str
    params: str
    names: dict[str, str]  # of the arguments that stand for a case's x, z, weight, bias and eps
    differentiated: tuple[str, ...]  # those of them that require a gradient
    written: tuple[str, ...]  # and those that are updated in place
    is_per_sample: bool  # a part of the batch can be called alone, and gives that part of the first output
    why_no_gradients: str = ""

    def takes(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            size % step == 0 if step else size == own
            for size, own, step in zip(shape, self.shape, self.steps, strict=True)
        )

    def _shape_near(self, recipe: Recipe) -> tuple[int, ...]:
        shape, rank = recipe.shape, len(self.shape)
        if shape == self.shape or (self.takes(shape) and recipe.elements <= MOST_ELEMENTS):
            return shape
        if len(shape) != rank and OPS[recipe.op].has_channels:
            shape = (*shape[:2], *split(math.prod(shape[2:]), rank - 2))
        elif len(shape) != rank:
            shape = (*split(recipe.rows, rank - 1), recipe.n)
        counts = [-(-size // step) if step else 1 for size, step in zip(shape, self.steps, strict=True)]
        units = [step or own for step, own in zip(self.steps, self.shape, strict=True)]
        most = min(max(recipe.elements, _FEW * math.prod(units)) * 2, MOST_ELEMENTS)
        while math.prod(counts) * math.prod(units) > most and max(counts) > 1:
            longest = counts.index(max(counts))
            counts[longest] = (counts[longest] + 1) // 2
        return tuple(count * unit for count, unit in zip(counts, units, strict=True))

    def fit(self, recipe: Recipe) -> Recipe:
        """The nearest case that it has the arguments for."""
        has_weight = "weight" in self.names
        shared = {name: "stepped" for name in self.written if recipe.strides.of(name) in SHARING_STRIDES}
        strides = recipe.strides.but(**shared)
        return recipe.but(
            shape=self._shape_near(recipe),
            weights=recipe.weights
            if recipe.weights == "uniform" or (has_weight and recipe.parameters)
            else "normal",
            eps=recipe.eps if "eps" in self.names else Recipe().eps,
            frozen=tuple(name for name in recipe.frozen if name in self.differentiated),
            strides=strides if has_weight else strides.but(parameters="contiguous"),
            storage=recipe.storage if has_weight else recipe.storage.but(parameters=0),
            omitted="",
            normalized_axes=1,
            distinct=0,
        )

    def allows(self, recipe: Recipe) -> bool:
        """A reference does not say where a NaN may spread, since it may mask by a product or by a choice."""
        if recipe.follow_up in NON_FINITE or (recipe.follow_up == SMALLER_BATCHES and not self.is_per_sample):
            return False
        if (recipe.sequence in RESIZING or recipe.follow_up == EMPTY_BATCH) and self.steps[0] != 1:
            return False
        other_axis = -1 if OPS[recipe.op].has_channels else 1
        if recipe.sequence == "after_other_size" and self.shape[2:] and not self.steps[other_axis]:
            return False
        # A shape that the user names may be of any size.
        return self.takes(recipe.shape) and self.fit(recipe).but(shape=recipe.shape) == recipe

    def describe(self) -> str:
        sizes = (
            "any" if step == 1 else f"a multiple of {step}" if step else str(own)
            for own, step in zip(self.shape, self.steps, strict=True)
        )
        return f"({', '.join(sizes)})"

    def gaps(self) -> Iterator[str]:
        """In words that follow "not tested:"."""
        if fixed := [str(axis) for axis, step in enumerate(self.steps) if not step]:
            yield f"other sizes of axis {joined(fixed)} (the example fixes {'them' if fixed[1:] else 'it'})"
