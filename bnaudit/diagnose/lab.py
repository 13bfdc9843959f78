"""Experiments on one implementation. They see only what it returns, never its name or source."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from bnaudit.cases.case import Case, Conventions, Expected
from bnaudit.cases.recipe import COUNTED_RANGES, PLAIN_SHAPE, RANKS, Recipe
from bnaudit.executor import Call, Executor, Job, Observation
from bnaudit.floats.arrays import Array, decode, encode, format_of
from bnaudit.inputs.expansion import expand_values, with_residual
from bnaudit.inputs.grid import compiled_shapes, plain_shape, suits_compiling
from bnaudit.measure.plain import PlainMeasure
from bnaudit.norms.ops import OPS, split
from bnaudit.norms.outputs import GRADIENT_SUMS, OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.results import Measurement, PathInfo, Plan
from bnaudit.results.conditions import Conditions

T = TypeVar("T")
SMALL_SHAPE = (3, 4, 2, 2)
CHEAP = 1 << 16  # elements: a call on so few takes about as long as on none
LARGEST_TRIAL = 1 << 27  # elements, whose float64 copies still fit in memory
_MOST_CHANNELS = 16  # of a trial, that are looked at in float64


def as_rows(array: Array, case: Case) -> Array:
    """Any input or output in float64, with a row for each mean and variance. A vector becomes a column."""
    return (
        np.ascontiguousarray(case.grouping.as_rows(decode(array)))
        if array.ndim > 1
        else decode(array)[:, None]
    )


def with_rows(case: Case, **rows: Array) -> Case:
    """The case with some of its full-size tensors replaced, each given as rows of float64."""
    tensors = {name: case.grouping.from_rows(each) for name, each in rows.items()}
    return case.with_tensors({name: encode(t, case.format).copy() for name, t in tensors.items()})


def with_row_count(recipe: Recipe, count: int) -> Recipe:
    """About so many rows, as long as its own. For a batch norm, so many channels."""
    (_, groups, members, _), (batch, _, *image) = recipe.grouping.view, recipe.shape
    if recipe.grouping.spans_batch:
        return recipe.but(shape=(batch, count, *image))
    if not OPS[recipe.op].has_channels:
        return recipe.but(shape=(*split(count, len(recipe.shape) - 1), recipe.n))
    kept = min(groups, count)
    return recipe.but(shape=(-(-count // kept), kept * members, *image), groups=kept)


def shortened(recipe: Recipe, factor: int, output: str = "") -> Recipe:
    """With the sums behind `output` about `factor` times shorter, longest axes first.

    None falls to 1, which picks a kernel.
    """
    sizes, rank = list(recipe.shape), len(recipe.shape)
    along = OPS[recipe.op].axis % rank
    sizes[1] //= recipe.groups or 1
    axes = [along] if not OPS[recipe.op].has_channels else range(2 - bool(recipe.groups), rank)
    if recipe.grouping.spans_batch or output in GRADIENT_SUMS:
        axes = [axis for axis in range(rank) if axis != along]
    for _ in range(factor.bit_length() - 1 if axes else 0):
        axis = max(axes, key=sizes.__getitem__)
        sizes[axis] = (sizes[axis] + 1) // 2 if sizes[axis] > 2 else sizes[axis]
    sizes[1] *= recipe.groups or 1
    return recipe.but(shape=tuple(sizes))


@dataclass(frozen=True, eq=False)
class Trial:
    """A call, with its tensors."""

    case: Case
    conventions: Conventions
    measurement: Measurement
    arrays: dict[str, Array]
    # From a user's reference, in place of the rest.
    expected: dict[str, Expected] = field(default_factory=dict)

    @cached_property
    def measure(self) -> PlainMeasure:
        return PlainMeasure(self.case, self.conventions, self.arrays)

    def got(self, output: str) -> Array:
        return as_rows(self.arrays[output], self.case)

    def exact(self, output: str) -> Array:
        return as_rows(self.measure.exact[output], self.case)

    def allowance(self, output: str) -> Array:
        return as_rows(self.measure.allowance(output, format_of(self.arrays[output])), self.case)

    def around_worst(self, output: str, most: int = _MOST_CHANNELS) -> "Trial":
        """The trial in a few rows: first the worst one in `output`, and then those that follow it."""
        index, grouping = self.measurement.outputs[output].index, self.case.grouping
        if not index or not OUTPUTS[output].per_channel:
            return self.from_row(grouping.row_of(index) if index else 0, output, most)
        return self.from_row(
            index[0] // (1 if output in SAVED_STATISTICS else grouping.view[2]), output, most
        )

    def from_row(self, row: int, output: str, most: int = _MOST_CHANNELS) -> "Trial":
        """Enough of it to work out `output` in a few rows. A sum over the samples needs them all."""
        case, (samples, groups, members, _) = self.case, self.case.grouping.view
        is_whole = case.grouping.spans_batch or output in (*GRADIENT_SUMS, *RUNNING_STATISTICS)
        count = max(1, min(most, 4 * CHEAP // (case.x.size // groups if is_whole else case.n)))
        own_groups = (row + np.arange(min(groups, count))) % groups
        own_samples = np.arange(samples)
        if not is_whole:
            own_samples = (row // groups + own_samples[: count // len(own_groups)]) % samples
        image = case.x.shape[2:] if OPS[case.op].has_channels else ()
        shape = (len(own_samples), len(own_groups) * members, *image)

        def cut(name: str, tensor: Array) -> Array:
            if tensor.ndim > 1:
                return tensor.reshape(samples, groups, -1)[np.ix_(own_samples, own_groups)].reshape(shape)
            if name in SAVED_STATISTICS and not case.grouping.spans_batch:
                return tensor.reshape(samples, groups)[np.ix_(own_samples, own_groups)].ravel()
            return tensor.reshape(groups, -1)[own_groups].ravel()

        is_all = len(own_samples) == samples
        arrays = {
            n: cut(n, a)
            for n, a in self.arrays.items()
            if is_all or n not in (*GRADIENT_SUMS, *RUNNING_STATISTICS)
        }
        tensors: dict[str, Any] = {name: cut(name, tensor) for name, tensor in case.tensors().items()}
        return replace(
            self, case=replace(case, **tensors, groups=case.groups and len(own_groups)), arrays=arrays
        )


class Lab:
    """Runs each recipe on whichever of `paths` takes it. They are one function, on different layouts."""

    def __init__(self, executor: Executor, paths: Sequence[PathInfo], plan: Plan) -> None:
        self.path, self.plan, self.op = paths[0], plan, OPS[plan.op]
        self._paths, self._executor = paths, executor
        self.twice = False  # whether to make each call twice, for a kernel whose second call may differ
        self.layouts = tuple(dict.fromkeys(layout for path in paths for layout in path.layouts))
        self.conventions = Conventions(**self.path.conventions)
        self._formulas: Sequence[tuple[Conditions, Hashable]] = ()
        self._measured: dict[Recipe, Measurement | None] = {}
        self._remembered: dict[Hashable, Any] = {}
        self._last_trial: dict[Recipe, list[Observation]] = {}

    def knowing(self, formulas: Sequence[tuple[Conditions, Hashable]]) -> "Lab":
        """The same lab, for experiments that must allow for the faulty formulas that are already proved."""
        lab = copy(self)
        lab._formulas = formulas
        return lab

    def known_formulas(self, measurement: Measurement) -> list[Hashable]:
        return [name for conditions, name in self._formulas if conditions.hold_for(measurement)]

    def observe(self, recipes: Sequence[Recipe], **options: Any) -> list[Observation]:
        """Run the recipes one after the other in one process. `options` are those of a Job."""
        calls = tuple(Call(self.path_for(recipe).name, recipe) for recipe in recipes)
        options = {"stage": "diagnosis", "twice": self.twice, **options}
        return self._executor.observe(Job(calls, self.plan.threads, **options))

    def path_for(self, recipe: Recipe) -> PathInfo:
        return next((path for path in self._paths if recipe.layout in path.layouts), self.path)

    def runs(self, name: str) -> bool:
        return any(path.name == name for path in self._paths)

    def takes_layout(self, layout: str) -> bool:
        """One that takes any strides takes the dense layouts too."""
        return bool(self.path.backend) or layout in self.layouts or "strided" in self.layouts

    def fitted(self, recipe: Recipe) -> Recipe:
        """As near to it as a kernel's example allows."""
        example = self.path.example
        return example.fit(recipe) if example and self.path.rules_out_call(recipe) else recipe

    def can_run(self, recipe: Recipe) -> bool:
        # With an axis of size 1 among them, several normalised axes would pass for one.
        if recipe.normalized_axes > 1 and (1 in recipe.normalized_shape or recipe.rank > max(RANKS)):
            return False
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

    def measure_all(self, recipes: Sequence[Recipe]) -> list[Measurement | None]:
        """Measure each recipe once, in one job. None where the path cannot be asked."""
        recipes = list(map(self.fitted, recipes))
        new = dict.fromkeys(recipe for recipe in recipes if recipe not in self._measured)
        if asked := list(filter(self.can_run, new)):
            new |= {seen.measurement.recipe: seen.measurement for seen in self.observe(asked)}
        self._measured |= new
        return [self._measured[recipe] for recipe in recipes]

    def measure(self, recipe: Recipe) -> Measurement | None:
        return self.measure_all([recipe])[0]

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
        seen = None if values else self._last_trial.get(recipe)
        if not seen and self.can_run(recipe) and recipe.elements <= LARGEST_TRIAL:
            seen = self.observe([recipe], values=values, keep_outputs=True)
        if not seen:
            return None
        if not values:
            self._last_trial.clear()
            self._last_trial[recipe] = seen
        errors = seen[0].measurement.outputs
        usable = {
            name: array
            for name, array in seen[0].arrays.items()
            if name in errors and errors[name].fault in ("", "non_finite")
        }
        if output not in usable or not ("y" in usable or self.op.has_reference):
            return None
        return Trial(
            values or self.values(recipe), self.conventions, seen[0].measurement, usable, seen[0].expected
        )

    def on_plain_shapes(self, recipe: Recipe) -> list[Recipe]:
        if self.path.compiles:
            shapes = plain_shape(recipe.op), compiled_shapes(self.plan)[1 % len(compiled_shapes(self.plan))]
            return [recipe.like(PLAIN_SHAPE).but(shape=shape) for shape in shapes]
        plain = (recipe.like(shape).in_rank(self.path.usual_rank) for shape in (PLAIN_SHAPE, SMALL_SHAPE))
        return list(map(self.fitted, plain))

    def widened(self, recipe: Recipe, rows: int = _MOST_CHANNELS) -> Recipe:
        """The recipe with enough rows that no result is luck, where that is cheap."""
        is_cheap = not self.path.compiles and recipe.n * rows <= CHEAP
        fewest = 2 if self.op.spans_batch else 1  # a single channel picks a kernel of its own
        return (
            self.fitted(with_row_count(recipe, rows)) if is_cheap and fewest <= recipe.rows < rows else recipe
        )

    def shorter(self, recipe: Recipe, factor: int, output: str = "") -> Recipe:
        """The recipe with shorter sums. A path that compiles each shape goes to one that it has."""
        if self.path.compiles:
            return min(recipe, recipe.like(PLAIN_SHAPE), key=lambda each: each.n)
        return self.fitted(shortened(recipe, factor, output))
