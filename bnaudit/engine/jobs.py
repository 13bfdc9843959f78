"""A sweep's fixed cases, as jobs for the paths that take them."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from bnaudit.cases.recipe import AUTOGRAD_MODES, LAYOUTS, TRAINED, Recipe
from bnaudit.executor import Call, Job
from bnaudit.inputs import grid, workloads
from bnaudit.inputs.grid import GridPoint
from bnaudit.results import Measurement, PathInfo, Plan, RunData
from bnaudit.results.tally import grouped

_REPEAT_EVERY = 3  # state that one call leaves to the next shows on most inputs
# In elements: a tiny case, what any call costs besides its own, and the most in a batch.
_TINY, _CALL, _BATCH = 1 << 13, 1 << 16, 1 << 21


def size_of(job: Job) -> int:
    return min(call.recipe.elements for call in job.calls)


def without(done: Container[Call], jobs: Iterable[Job]) -> list[Job]:
    left = (replace(job, calls=tuple(call for call in job.calls if call not in done)) for job in jobs)
    return [job for job in left if job.calls]


def in_batches(jobs: Iterable[Job]) -> list[Job]:
    """Joined into jobs of some tens of milliseconds. Tiny cases come first, and extreme ones last."""

    def kind(job: Job) -> tuple[bool, bool, str, bool]:
        return job.calls[0].recipe.range == "extreme", size_of(job) > _TINY, job.series, job.twice

    batches: list[Job] = []
    for _, alike in sorted(grouped(jobs, kind).items(), key=lambda pair: pair[0][:2]):
        size = _BATCH
        for job in alike:
            if size >= _BATCH:
                batches.append(replace(job, calls=()))
                size = 0
            batches[-1] = replace(job, calls=batches[-1].calls + job.calls)
            size += sum(call.recipe.elements + _CALL for call in job.calls)
    return batches


def _by_layout(calls: Iterable[Call]) -> tuple[Call, ...]:
    """Calls in one layout stay together, since they share its tensors."""
    return tuple(sorted(calls, key=lambda call: LAYOUTS.index(call.recipe.layout)))


def grid_job(point: GridPoint, paths: Sequence[PathInfo], plan: Plan) -> Job:
    calls = (Call(path.name, recipe) for path in paths for recipe in grid.as_given(point, path, plan))
    twice = point.series == "narrow" or point.recipes[0].seed % _REPEAT_EVERY == 0
    return Job(_by_layout(calls), plan.threads, "grid", point.series, twice=twice)


def _kinds(run: RunData) -> list[tuple[str, str]]:
    return list(dict.fromkeys((target.dtype, target.params) for target in run.targets))


def step_jobs(run: RunData, paths: Sequence[PathInfo]) -> Iterator[Job]:
    """The workloads' values stepped up at full size, with the same bits for each path that can afford it."""
    plan, paths = run.plan, [path for path in paths if path.accelerated and not path.compiles]
    for (workload, shape), kind in product(workloads.stepped_layers(plan), _kinds(run)):
        for step in workloads.steps_from(workloads.values_of(workload, shape, *kind, plan)):
            calls = [
                Call(p.name, r) for p in paths for r in workloads.in_layouts(step, p, plan) if p.accepts(r)
            ]
            if calls and step.range in plan.ranges:
                yield Job(_by_layout(calls), plan.threads, "grid", workloads.STEPS, twice=False)


def layer_jobs(run: RunData, paths: Sequence[PathInfo], earlier: Sequence[Measurement]) -> Iterator[Job]:
    """`earlier` are the layers of a run that this one imitates. They set the thread counts."""
    plan, cores = run.plan, min((int(e["cores"]) for e in run.environments.values()), default=1)
    counts = sorted({m.threads for m in earlier} or ({plan.threads} if plan.pins_threads else {1, cores}))

    def job(series: str, wanted: Iterable[tuple[PathInfo, Recipe, int]]) -> Job:
        # The count is part of the recipe, so that diagnosis and replay use it too.
        calls = (
            Call(path.name, recipe.but(threads=0 if threads == plan.threads else threads))
            for path, recipe, threads in wanted
            if path.accepts(recipe)
        )
        return Job(tuple(calls), plan.threads, "timing", series, twice=False, timed=plan.timed)

    def calls_of(values: Recipe) -> Iterator[tuple[PathInfo, Recipe, int]]:
        # Beside a path that has no backward pass, the others run without theirs too.
        passes = {path.backward for path in paths if values.dtype not in path.unavailable}
        for path, mode in product(paths, AUTOGRAD_MODES[: len(passes)]):
            for recipe in workloads.in_layouts(values.but(autograd=mode), path, plan):
                yield from ((path, recipe, n) for n in (counts if path.device == "cpu" else [plan.threads]))

    for workload in plan.workloads:
        for shape, kind in product(workload.layers, _kinds(run)):
            yield job(workload.name, calls_of(workloads.values_of(workload, shape, *kind, plan)))
    # Timed cases of a run that has no workloads count toward a verdict like any other.
    for m in {(m.recipe, m.threads): m for m in earlier if m.recipe.values != TRAINED}.values():
        yield job(m.series, ((path, m.recipe, m.threads) for path in paths))
