"""Hypothesis at work: climbing toward the worst input, and shrinking toward the smallest."""

import math
import tempfile
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample

from bnaudit import strategies
from bnaudit.executor import Call, Executor, Job
from bnaudit.inputs import dispatch, shapes
from bnaudit.inputs.other_ops import carried_over
from bnaudit.recipe import AUTOGRAD_MODES, PLAIN_SHAPE, Recipe, StorageOffsets, Strides
from bnaudit.results import Measurement, PathInfo, Plan

T = TypeVar("T")

_MOST_ELEMENTS = 1 << 18
_MOST_BITS = 64.0  # what a fault or a crash scores


class _EnoughShrinking(BaseException):
    """Stops shrinking, which Hypothesis cannot limit. It would take an Exception for a failing example."""


def _home_directory() -> Path:
    home: Any = configuration.storage_directory(intent_to_write=False)
    return home if isinstance(home, Path) else Path(home.path)  # newer releases wrap it


class _Home:
    """A temporary folder for the caches that Hypothesis keeps in ./.hypothesis even without a database."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def elsewhere(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = _home_directory()
                self._folder = tempfile.TemporaryDirectory(prefix="bnaudit-", ignore_cleanup_errors=True)
                configuration.set_hypothesis_home_dir(self._folder.name)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    configuration.set_hypothesis_home_dir(self._before)
                    self._folder.cleanup()


_HOME = _Home()


def _settings(examples: int, *phases: Phase) -> hypothesis.settings:
    # All spelled out, since CI=true and the user's own profiles change the defaults.
    return hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )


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
    offsets = st.sampled_from((0, *dispatch.STORAGE_OFFSETS))
    axes: dict[str, st.SearchStrategy[Any]] = {
        "storage": st.builds(
            StorageOffsets, x=offsets, dy=offsets, z=offsets, parameters=offsets, running=offsets
        ),
        "frozen": st.sampled_from(dispatch.FROZEN),
        "autograd": st.sampled_from(AUTOGRAD_MODES[1:]),
        "threads": st.sampled_from(dispatch.THREAD_COUNTS),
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
    @_settings(examples, Phase.generate, Phase.target)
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

    with _HOME.elsewhere():
        attempt()
    if failures:
        raise failures[0]
    return kept, tried


def shrink(
    ladders: Sequence[Sequence[T]], still_fails: Callable[[list[T]], bool], seed: int, most_tries: int
) -> list[T]:
    """One rung of each ladder, as low as Hypothesis can get while `still_fails`. It does at the top."""
    # Bisecting each ladder first is far cheaper, and leaves Hypothesis the gains that need several at once.
    tops = [ladder[-1] for ladder in ladders]
    shortened = []
    for index, ladder in enumerate(ladders):

        def fails_at(rung: T, index: int = index) -> bool:
            return still_fails([*tops[:index], rung, *tops[index + 1 :]])

        lowest = 0 if fails_at(ladder[0]) else bisect_left(ladder, True, 1, len(ladder) - 1, key=fails_at)
        tops[index] = ladder[lowest]
        shortened.append(ladder[: lowest + 1])
    best, tries = [len(ladder) - 1 for ladder in shortened], count()

    def rungs_at(indices: Sequence[int]) -> list[T]:
        return [ladder[i] for i, ladder in zip(indices, shortened, strict=True)]

    def fails(drawn: tuple[int, ...]) -> bool:
        nonlocal best
        if next(tries) == most_tries:
            raise _EnoughShrinking
        # Most draws land past the top rung and are held there, so Hypothesis starts from the known failure.
        indices = [min(i, len(ladder) - 1) for i, ladder in zip(drawn, shortened, strict=True)]
        if failed := still_fails(rungs_at(indices)):
            best = min(best, indices)
        return failed

    draws = st.tuples(*(st.integers(0, 8 * (len(ladder) - 1)) for ladder in shortened))
    with _HOME.elsewhere(), suppress(NoSuchExample, Flaky, _EnoughShrinking):
        hypothesis.find(
            draws, fails, settings=_settings(20, Phase.generate, Phase.shrink), random=Random(seed)
        )
    return rungs_at(best)
