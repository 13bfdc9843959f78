"""Experiments on one implementation. They see only what it returns, never its name or source."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from bnaudit.arrays import Array, channel_rows, decode, encode, format_of
from bnaudit.case import Case, Conventions
from bnaudit.executor import Call, Executor, Job, Observation
from bnaudit.inputs.expansion import expand_values, with_residual
from bnaudit.inputs.grid import compiled_shapes, suits_compiling
from bnaudit.inputs.shapes import Shape
from bnaudit.measure.plain import PlainMeasure
from bnaudit.outputs import channel_of
from bnaudit.recipe import COUNTED_RANGES, PLAIN_SHAPE, Recipe
from bnaudit.results import Measurement, PathInfo, Plan

T = TypeVar("T")
SMALL_SHAPE = (3, 4, 2, 2)
CHEAP = 1 << 16  # elements: a call on so few takes about as long as on none
_MOST_CHANNELS = 16  # of a trial, that are looked at in float64


def as_rows(array: Array) -> Array:
    """Any input or output in float64, with one row for each channel."""
    return channel_rows(decode(array)) if array.ndim > 1 else decode(array)[:, None]


def with_rows(case: Case, **rows: Array) -> Case:
    """The case with some of its (N, C, ...) tensors replaced, each given as (C, n) float64."""
    shape = case.x.shape
    tensors = {name: r.reshape(shape[1], shape[0], *shape[2:]).swapaxes(0, 1) for name, r in rows.items()}
    return case.with_tensors({name: encode(t, case.format).copy() for name, t in tensors.items()})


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

    def around_worst(self, output: str, most: int = _MOST_CHANNELS) -> "Trial":
        """The trial in a few channels: first the worst one in `output`, and then those that follow it."""
        index, channels = self.measurement.outputs[output].index, self.case.channels
        count = max(1, min(channels, most, 4 * CHEAP // self.case.n))
        worst = channel_of(output, index) if index else 0
        return self.in_channels([(worst + step) % channels for step in range(count)])

    def in_channels(self, channels: Sequence[int]) -> "Trial":
        def cut(tensors: dict[str, Array]) -> dict[str, Any]:
            return {name: t.take(channels, int(t.ndim > 1)) for name, t in tensors.items()}

        return replace(self, case=replace(self.case, **cut(self.case.tensors())), arrays=cut(self.arrays))


class Lab:
    """Runs each recipe on whichever of `paths` takes it. They are one function, on different layouts."""

    def __init__(
        self, executor: Executor, paths: Sequence[PathInfo], plan: Plan, *, twice: bool = False
    ) -> None:
        self.path, self.plan, self._paths, self._executor, self._twice = (
            paths[0],
            plan,
            paths,
            executor,
            twice,
        )
        self.layouts = tuple(dict.fromkeys(layout for path in paths for layout in path.layouts))
        self.conventions = Conventions(**self.path.conventions)
        # The formulas of the defects that are known to touch a case.
        self.known_formulas: Callable[[Measurement], list[str]] = lambda measurement: []
        self._measured: dict[Recipe, Measurement | None] = {}
        self._remembered: dict[Hashable, Any] = {}
        self._last_trial: tuple[Recipe, Observation] | None = None

    def observe(self, recipes: Sequence[Recipe], **options: Any) -> list[Observation]:
        """Run the recipes one after the other in one process. `options` are those of a Job."""
        calls = tuple(Call(self.path_for(recipe).name, recipe) for recipe in recipes)
        options = {"stage": "diagnosis", "twice": self._twice, **options}
        return self._executor.observe(Job(calls, self.plan.threads, **options))

    def path_for(self, recipe: Recipe) -> PathInfo:
        return next((path for path in self._paths if recipe.layout in path.layouts), self.path)

    def runs(self, name: str) -> bool:
        return any(path.name == name for path in self._paths)

    def takes_layout(self, layout: str) -> bool:
        """One that takes any strides takes the dense layouts too."""
        return bool(self.path.backend) or layout in self.layouts or "strided" in self.layouts

    def can_run(self, recipe: Recipe) -> bool:
        is_declared = not (self.path.why_not(recipe.dtype, recipe.params) or self.path.rules_out_call(recipe))
        return is_declared and recipe.dtype not in self.path.unavailable and self.takes_layout(recipe.layout)

    def is_quick(self, recipe: Recipe) -> bool:
        """Whether it needs no new compilation."""
        return not self.path.compiles or suits_compiling(recipe, self.plan)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = compute()
        remembered: T = self._remembered[key]
        return remembered

    def measure(self, recipe: Recipe) -> Measurement | None:
        """Measure the recipe, once. None if the path cannot be asked."""
        if recipe not in self._measured:
            answers = self.observe([recipe]) if self.can_run(recipe) else []
            self._measured[recipe] = answers[0].measurement if answers else None
        return self._measured[recipe]

    def worked_around(self, recipe: Recipe, change: str) -> Measurement | None:
        """The same values with one of the caller's CHANGES, judged as the recipe's own."""
        seen = self.once((recipe, change), lambda: self.observe([recipe], workaround=change))
        return seen[0].measurement if seen else None

    def failures(self) -> list[Measurement]:
        """Every failure that `measure` has seen, in the paths' own layouts and the ranges that count."""
        failing = (m for m in self._measured.values() if m and m.exceeds())
        return [m for m in failing if m.recipe.layout in self.layouts and m.recipe.range in COUNTED_RANGES]

    def values(self, recipe: Recipe) -> Case:
        case = expand_values(recipe)
        return self.conventions.as_received(with_residual(case, recipe) if self.path.fused else case)

    def trial(self, recipe: Recipe, output: str, values: Case | None = None) -> Trial | None:
        """Call the path and keep its tensors. None unless it returned a usable y and `output`."""
        if not values and self._last_trial and self._last_trial[0] == recipe:
            seen = [self._last_trial[1]]
        else:
            seen = self.observe([recipe], values=values, keep_outputs=True) if self.can_run(recipe) else []
        if not seen:
            return None
        if not values:
            self._last_trial = recipe, seen[0]
        errors = seen[0].measurement.outputs
        usable = {
            name: array
            for name, array in seen[0].arrays.items()
            if name in errors and errors[name].fault in ("", "non_finite")
        }
        if "y" not in usable or output not in usable:
            return None
        return Trial(values or self.values(recipe), self.conventions, seen[0].measurement, usable)

    def plain_shapes(self) -> tuple[Shape, ...]:
        if self.path.compiles:
            return PLAIN_SHAPE, compiled_shapes(self.plan)[1 % len(compiled_shapes(self.plan))]
        return tuple(Recipe(shape=s).in_rank(self.path.usual_rank).shape for s in (PLAIN_SHAPE, SMALL_SHAPE))

    def widened(self, recipe: Recipe, channels: int = _MOST_CHANNELS) -> Recipe:
        """The recipe with enough channels that no result is luck, where that is cheap."""
        is_cheap = not self.path.compiles and recipe.n * channels <= CHEAP
        return (
            recipe.but(shape=with_channels(recipe.shape, channels))
            if is_cheap and 1 < recipe.channels < channels
            else recipe
        )

    def shorter(self, recipe: Recipe, factor: int) -> Recipe:
        """The recipe with a smaller n. A path that compiles each shape goes to one that it has."""
        if self.path.compiles:
            return recipe.but(shape=min(recipe.shape, PLAIN_SHAPE, key=lambda s: math.prod(s) // s[1]))
        return recipe.but(shape=shortened(recipe.shape, factor))
