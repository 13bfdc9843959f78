"""Hypothesis's search for the input on which each path is worst."""

import math
from collections.abc import Sequence
from typing import Any

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st

from bnaudit import strategies
from bnaudit.cases.recipe import AUTOGRAD_MODES, PLAIN_SHAPE, Recipe, StorageOffsets, Strides
from bnaudit.executor import Call, Executor, Job
from bnaudit.inputs import production_cases, shapes
from bnaudit.inputs.hypothesis_runs import HOME, settings_for
from bnaudit.inputs.other_ops import carried_over
from bnaudit.results import Measurement, PathInfo, Plan

_MOST_ELEMENTS = 1 << 18
_MOST_BITS = 64.0  # what a fault or a crash scores


def _score(measurement: Measurement) -> float:
    """What the search climbs. All faults score alike, or it would store each new NaN as a record."""
    severity = measurement.severity_in()
    return _MOST_BITS if severity.fault else min(math.log2(1 + severity.ratio), _MOST_BITS - 1)


def _for_compiled(recipe: Recipe) -> Recipe:
    """The recipe on a shape and constants of the grid's, so that its compiled programs serve."""
    present = {
        axis: "normal" if axis == "weights" else "zero"
        for axis in ("weights", "running")
        if getattr(recipe, axis) == "absent"
    }
    strides = recipe.strides if recipe.layout != "strided" else Strides.uniform("stepped")
    return recipe.called_plainly().but(eps=1e-5, momentum=0.1, strides=strides, **present).like(PLAIN_SHAPE)


@st.composite
def _production_shapes(draw: st.DrawFn) -> tuple[int, ...]:
    """Real widths, with other sizes on and beside the block sizes."""
    sizes = [draw(st.sampled_from(shapes.WIDTHS))]
    for _ in range(draw(st.integers(1, 4))):
        room, least = _MOST_ELEMENTS // math.prod(sizes), 2 if len(sizes) == 1 else 1
        sizes.append(draw(st.sampled_from([size for size in shapes.EXTENTS if least <= size <= room])))
    channels, *others = sizes
    batch, *image = draw(st.permutations(others))
    return batch, channels, *image


@st.composite
def _as_in_production(draw: st.DrawFn, recipes: st.SearchStrategy[Recipe]) -> Recipe:
    """A recipe, at times with a production shape, and at times called in another way."""
    recipe = draw(recipes)
    if draw(st.booleans()):
        recipe = recipe.but(shape=draw(_production_shapes()))
    offsets = st.sampled_from((0, *production_cases.STORAGE_OFFSETS))
    axes: dict[str, st.SearchStrategy[Any]] = {
        "storage": st.builds(
            StorageOffsets, x=offsets, dy=offsets, z=offsets, parameters=offsets, running=offsets
        ),
        "frozen": st.sampled_from(production_cases.FROZEN),
        "autograd": st.sampled_from(AUTOGRAD_MODES[1:]),
        "threads": st.sampled_from(production_cases.THREAD_COUNTS),
    }
    return recipe.but(**{axis: draw(values) for axis, values in axes.items() if draw(st.integers(0, 3)) == 3})


def climb(
    executor: Executor, paths: Sequence[PathInfo], plan: Plan, dtype: str, params: str, examples: int
) -> tuple[list[Measurement], int]:
    """Steer toward each path's largest ratio. Returns the measurements that set a record, and a count."""
    records: dict[tuple[str, str, str], tuple[int, float]] = {}
    kept: list[Measurement] = []
    tried = 0
    # The grid has the narrow range to itself, and the extreme one would always win the climb.
    ranges = [name for name in ("wide", "typical") if name in plan.ranges][:1]
    layouts = [name for name in plan.layouts if any(name in path.layouts for path in paths)]
    if not ranges or not layouts:
        return kept, tried
    failures: list[BaseException] = []
    recipes = strategies.recipes(dtype=dtype, params=params, range=ranges, layout=layouts[-1])

    @hypothesis.seed(f"{plan.seed} {dtype} {params}")
    @settings_for(examples, Phase.generate, Phase.target)
    @hypothesis.given(_as_in_production(recipes))
    def attempt(drawn: Recipe) -> None:
        nonlocal tried
        drawn = plan.with_its_threads(carried_over(drawn, plan.op))
        variants = [
            drawn if name == layouts[-1] else drawn.but(strides=Strides.uniform(name)) for name in layouts
        ]
        calls = [
            Call(p.name, _for_compiled(r) if p.compiles else r)
            for variant in variants
            for p in paths
            if p.accepts(r := p.in_its_rank(variant, plan))
        ]
        calls = [call for call in calls if call.recipe.range in plan.ranges]
        try:
            measurements = (
                [] if failures else executor.measure(Job(tuple(calls), plan.threads, "search", twice=False))
            )
        except Exception as error:  # or Hypothesis would take it for a failing example, and run it again
            failures.append(error)
            return
        tried += 1
        scores: dict[str, float] = {}
        for m in (m for m in measurements if m.verdict != "unsupported"):
            scores[m.path] = max(scores.get(m.path, 0.0), _score(m))
            key = m.path, m.recipe.range, m.worst_output or ""
            rank = m.severity_in().rank, _score(m)
            if rank > records.get(key, (0, 0.0)):
                records[key] = rank
                kept.append(m)
        for path, score in scores.items():
            hypothesis.target(score, label=path)

    with HOME.elsewhere():
        attempt()
    if failures:
        raise failures[0]
    return kept, tried
