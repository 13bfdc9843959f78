"""Experiments on one path. They see only what the kernel returns, never its name or source."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from bnaudit.arrays import Array, channel_rows, decode, encode, format_of
from bnaudit.case import Case, Conventions
from bnaudit.executor import Call, Executor, Job
from bnaudit.inputs.expansion import expand_values, with_residual
from bnaudit.inputs.grid import compiled_shapes
from bnaudit.inputs.shapes import Shape
from bnaudit.measure.plain import PlainMeasure
from bnaudit.recipe import COUNTED_RANGES, PLAIN_SHAPE, Recipe
from bnaudit.results import Measurement, PathInfo, Plan

SMALL_SHAPE = (3, 4, 2, 2)


def as_rows(array: Array) -> Array:
    """Any input or output in float64, with one row for each channel."""
    return channel_rows(decode(array)) if array.ndim > 1 else decode(array)[:, None]


def with_rows(case: Case, **rows: Array) -> Case:
    """The case with some of its (N, C, ...) tensors replaced, each given as (C, n) float64."""
    shape = case.x.shape
    tensors = {name: r.reshape(shape[1], shape[0], *shape[2:]).swapaxes(0, 1) for name, r in rows.items()}
    return replace(case, **{name: encode(t, case.format).copy() for name, t in tensors.items()})  # type: ignore[arg-type]


def with_channels(shape: Shape, channels: int) -> Shape:
    return (shape[0], channels, *shape[2:])


def shortened(shape: Shape, factor: int) -> Shape:
    """The shape with n cut about `factor` times, longest axes first.

    None falls to 1, which picks a kernel.
    """
    sizes = list(shape)
    for _ in range(factor.bit_length() - 1):
        axis = max((a for a in range(len(sizes)) if a != 1), key=sizes.__getitem__)
        sizes[axis] = (sizes[axis] + 1) // 2 if sizes[axis] > 2 else sizes[axis]
    return tuple(sizes)


@dataclass(frozen=True, eq=False)
class Trial:
    """A call, with its tensors."""

    case: Case
    conventions: Conventions
    measurement: Measurement
    arrays: dict[str, Array]

    @cached_property
    def measure(self) -> PlainMeasure:
        return PlainMeasure(self.case, self.conventions, self.arrays)

    def got(self, output: str) -> Array:
        return as_rows(self.arrays[output])

    def exact(self, output: str) -> Array:
        return as_rows(self.measure.exact[output])

    def allowance(self, output: str) -> Array:
        return as_rows(self.measure.allowance(output, format_of(self.arrays[output])))


class Lab:
    def __init__(self, executor: Executor, path: PathInfo, plan: Plan, *, twice: bool = False) -> None:
        self.path, self.plan, self._executor, self._twice = path, plan, executor, twice
        self.conventions = Conventions(**path.conventions)
        self._measured: dict[Recipe, Measurement | None] = {}
        self._sequences: dict[tuple[Recipe, ...], list[Measurement]] = {}

    def _run(
        self, recipes: list[Recipe], values: Case | None, keep: bool
    ) -> list[tuple[Measurement, dict[str, Array]]]:
        calls = tuple(Call(self.path.name, recipe) for recipe in recipes)
        job = Job(calls, self.plan.threads, "diagnosis", values=values, keep_outputs=keep, twice=self._twice)
        return [(seen.measurement, seen.arrays) for seen in self._executor.observe(job)]

    def can_run(self, recipe: Recipe) -> bool:
        """Whether the path takes this layout. One that takes any strides takes the dense layouts too."""
        return recipe.layout in self.path.layouts or "strided" in self.path.layouts

    def measure(self, recipe: Recipe) -> Measurement | None:
        """Measure the recipe, once. None if the path cannot be asked."""
        if recipe not in self._measured:
            answers = self._run([recipe], None, False) if self.can_run(recipe) else []
            self._measured[recipe] = answers[0][0] if answers else None
        return self._measured[recipe]

    def failures(self) -> list[Measurement]:
        """Every failure that `measure` has seen, in the path's own layouts and the ranges that count."""
        failing = (m for m in self._measured.values() if m and m.exceeds())
        return [
            m for m in failing if m.recipe.layout in self.path.layouts and m.recipe.range in COUNTED_RANGES
        ]

    def in_sequence(self, recipes: list[Recipe]) -> list[Measurement]:
        """Measure the recipes one after the other in one process, with nothing in between."""
        if (key := tuple(recipes)) not in self._sequences:
            self._sequences[key] = [measurement for measurement, _ in self._run(recipes, None, False)]
        return self._sequences[key]

    def values(self, recipe: Recipe) -> Case:
        case = expand_values(recipe)
        return self.conventions.as_received(with_residual(case, recipe) if self.path.fused else case)

    def trial(self, recipe: Recipe, output: str, values: Case | None = None) -> Trial | None:
        """Call the path and keep its tensors. None unless it returned a usable y and `output`."""
        for measurement, arrays in self._run([recipe], values, True):
            errors = measurement.outputs
            if all(name in errors and errors[name].fault in ("", "non_finite") for name in ("y", output)):
                usable = {
                    name: a
                    for name, a in arrays.items()
                    if name in errors and errors[name].fault in ("", "non_finite")
                }
                return Trial(values or self.values(recipe), self.conventions, measurement, usable)
        return None

    def plain_shapes(self) -> tuple[Shape, ...]:
        return (
            (PLAIN_SHAPE, compiled_shapes(self.plan)[1 % len(compiled_shapes(self.plan))])
            if self.path.compiles
            else (PLAIN_SHAPE, SMALL_SHAPE)
        )

    def widened(self, recipe: Recipe, channels: int) -> Recipe:
        """The recipe with enough channels that no result is luck, where that is cheap."""
        is_cheap = not self.path.compiles and recipe.n * channels <= 1 << 16
        return (
            recipe.but(shape=with_channels(recipe.shape, channels))
            if is_cheap and 1 < recipe.channels < channels
            else recipe
        )

    def rescaled(self, recipe: Recipe, step: int) -> Recipe:
        """The recipe with x times 2**step, and eps in proportion unless that needs a new compilation."""
        return recipe.but(
            scale=recipe.scale + step, eps=recipe.eps * (1 if self.path.compiles else 4.0**step)
        )

    def shorter(self, recipe: Recipe, factor: int) -> Recipe:
        """The recipe with a smaller n. A path that compiles each shape goes to one that it has."""
        if self.path.compiles:
            return recipe.but(shape=min(recipe.shape, PLAIN_SHAPE, key=lambda s: math.prod(s) // s[1]))
        return recipe.but(shape=shortened(recipe.shape, factor))
