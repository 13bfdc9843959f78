"""The stages of a sweep. Each adds to the run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from threading import Semaphore
from typing import Any, TypeVar

from bnaudit.cases.recipe import AUTOGRAD_MODES, LAYOUTS, TRAINED, Recipe
from bnaudit.diagnose.write_up.merging import filed
from bnaudit.engine.capacity import how_many_fit, why_no_room
from bnaudit.engine.first_calls import FirstCalls
from bnaudit.executor import Call, Job, Supervisor
from bnaudit.inputs import further_calls, grid, huge_cases, workloads
from bnaudit.inputs.grid import GridPoint
from bnaudit.inputs.presets import PRESETS
from bnaudit.norms.ops import OPS
from bnaudit.results import Measurement, PathInfo, RunData, Target
from bnaudit.results.declarations import undeclared_limits
from bnaudit.results.measurement import DEVICE_FULL, OF_ANOTHER_CALL
from bnaudit.store import RunFolder
from bnaudit.system.progress import Progress

T = TypeVar("T")
Answer = TypeVar("Answer")
GRID, SEARCH, WORKLOADS, DIAGNOSIS = "hard inputs", "searching for worse", "real networks", "finding causes"
_LARGEST_SIDE_BY_SIDE = 1 << 30  # elements
_OUT_OF_MEMORY = re.compile("SIGKILL|MemoryError|allocate|out of memory")
_REPEAT_EVERY = 3  # state that one call leaves to the next shows on most inputs


class RunBuilder:
    """A run in the making."""

    def __init__(
        self, run: RunData, executor: Supervisor, folder: RunFolder | None, progress: Progress
    ) -> None:
        self._run, self._executor, self._folder, self._progress = run, executor, folder, progress
        self._plan, self._preset = run.plan, PRESETS[run.plan.preset]
        self._measurements = list(run.measurements)

    @property
    def run(self) -> RunData:
        remarks = tuple(dict.fromkeys((*self._run.remarks, *self._executor.remarks)))
        return replace(self._run, measurements=tuple(self._measurements), remarks=remarks)

    def _change(self, **changes: Any) -> None:
        self._run = replace(self._run, **changes)

    def _add(self, measurements: Sequence[Measurement]) -> None:
        before, observed = self._run, self._executor.environments
        new = {m.environment for m in measurements if m.environment} - before.environments.keys()
        loaded = self._executor.modules
        paths = tuple(p.but(modules=loaded.get(p.name, {}) | p.modules) for p in before.paths)
        if new or paths != before.paths:
            self._change(
                environments=before.environments | {key: observed[key] for key in sorted(new)}, paths=paths
            )
            if self._folder:
                self._folder.describe(self._run)
        if self._folder:
            self._folder.append(measurements)
        self._measurements += measurements

    def _share(self, items: Sequence[T]) -> Sequence[T]:
        """This shard's part of the work."""
        index, count = self._run.shard or (1, 1)
        return items[index - 1 :: count]

    def _each(self, stage: str, task: Callable[[T], Answer], items: Sequence[T]) -> Iterator[Answer]:
        return self._progress.track(stage, self._executor.each(task, items), len(items))

    @property
    def _paths(self) -> list[PathInfo]:
        """Those that can be called."""
        return [path for path in self._run.paths if not path.signature_mismatch]

    def take(self, tried: Sequence[FirstCalls]) -> None:
        """Keep what the first calls showed. A shard leaves their crashes to the one whose cases they are."""
        done = {Call(m.path, m.recipe) for m in self._measurements}
        for first in tried:
            shard, kept = self._run.shard, first.refusals
            if not shard or shard[0] == 1:
                kept += first.failures if first.path.signature_mismatch or not shard else ()
                self._add([m for m in kept if Call(m.path, m.recipe) not in done])
        self._change(remarks=(*self._run.remarks, *(first.advice for first in tried if first.advice)))

    def advise(self) -> None:
        if not self._run.shard:  # a part of the cases cannot show that all of a kind fail
            self._change(remarks=(*self._run.remarks, *undeclared_limits(self.run)))

    def measure_grid(self, points: Sequence[GridPoint]) -> None:
        done = {Call(m.path, m.recipe) for m in self._measurements}
        jobs, paths = [], self._paths
        for point in self._share(points):
            calls = (Call(p.name, recipe) for p in paths for recipe in grid.as_given(point, p, self._plan))
            # Calls in one layout stay together, since they share its tensors.
            if missing := sorted(
                (call for call in calls if call not in done), key=lambda c: LAYOUTS.index(c.recipe.layout)
            ):
                twice = point.series == "narrow" or point.recipes[0].seed % _REPEAT_EVERY == 0
                jobs.append(Job(tuple(missing), self._plan.threads, "grid", point.series, twice=twice))
        alone = [
            job
            for job in jobs
            if job.calls[0].recipe.elements > _LARGEST_SIDE_BY_SIDE and not self._plan.shapes
        ]
        for measurements in self._each(
            GRID, self._executor.measure, [job for job in jobs if job not in alone]
        ):
            self._add(measurements)
        for job in filter(self._fits, alone):
            self._add([m for m in self._executor.measure(job) if not self._ran_out_of_memory(m)])
        self._measure_other_calls()

    def _measure_other_calls(self) -> None:
        """Where a kernel broke in a call that only goes with a case, that call becomes a case."""
        done = {Call(m.path, m.recipe) for m in self._measurements}
        declined = [m for m in self._measurements if m.message == OF_ANOTHER_CALL]
        calls = {Call(m.path, other) for m in declined for other in further_calls.other_calls(m.recipe)}
        if missing := tuple(sorted(calls - done, key=repr)):
            self._add(self._executor.measure(Job(missing, self._plan.threads, "grid", further_calls.SERIES)))

    def _ran_out_of_memory(self, m: Measurement) -> bool:
        """What a kernel needs beside its tensors cannot be known beforehand, and is no defect."""
        if is_short := m.verdict == "crashed" and bool(_OUT_OF_MEMORY.search(m.message)):
            self._remark(f"{m.path} ran out of memory on the shape {m.recipe.shape}, so that was not tested.")
        return is_short

    def _remark(self, text: str) -> None:
        self._change(remarks=(*self._run.remarks, text))

    def measure_steps(self) -> bool:
        """Step up the workloads' values at full size, with the same bits for each path that can afford it.

        Returns whether there was any to do.
        """
        plan, done = self._plan, {Call(m.path, m.recipe) for m in self._measurements}
        paths = [path for path in self._paths if path.accelerated and not path.compiles]
        jobs = []
        for (workload, shape), kind in product(workloads.stepped_layers(plan), self._kinds()):
            for step in workloads.steps_from(workloads.values_of(workload, shape, *kind, plan)):
                calls = (
                    Call(p.name, r)
                    for p in paths
                    for r in workloads.in_layouts(step, p, plan)
                    if p.accepts(r)
                )
                if step.range in plan.ranges and (
                    ordered := sorted(calls, key=lambda call: call.recipe.layout)
                ):
                    jobs.append(Job(tuple(ordered), plan.threads, "grid", workloads.STEPS, twice=False))
        jobs = [replace(j, calls=tuple(c for c in j.calls if c not in done)) for j in self._share(jobs)]
        if not (jobs := [job for job in jobs if job.calls and self._fits(job)]):
            return False
        recipes = (job.calls[0].recipe for job in jobs)
        room = Semaphore(min(how_many_fit(recipe.shape, [recipe.dtype], ()) for recipe in recipes))

        def task(job: Job) -> tuple[Job, list[Measurement]]:
            with room:
                return job, self._executor.measure(job)

        crowded = []
        for job, measurements in self._each("real layers with harder values", task, jobs):
            if self._executor.slots > 1 and any(m.message == DEVICE_FULL for m in measurements):
                crowded.append(job)  # the other workers may have filled the card, so it runs again alone
            else:
                self._add(measurements)
        for job in crowded:
            self._add(self._executor.measure(job))
        return True

    def _kinds(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys((target.dtype, target.params) for target in self._run.targets))

    def _alive(self) -> list[Target]:
        """The targets that the grid measured something on."""
        measured = {m.target for m in self._measurements if m.outputs}
        return [target for target in self._run.targets if target in measured]

    def search(self) -> None:
        from bnaudit.engine.search import climb

        alive = self._alive()

        def task(kind: tuple[str, str]) -> tuple[list[Measurement], int]:
            paths = [path for path in self._paths if Target(path.name, *kind) in alive]
            return climb(self._executor, paths, self._plan, *kind, self._preset.search_examples)

        kinds = [(dtype, params) for dtype in self._plan.dtypes for params in self._plan.params_for(dtype)]
        for measurements, tried in self._each(SEARCH, task, self._share(kinds)):
            self._add(measurements)
            self._change(searched=self._run.searched + tried)

    def diagnose(self) -> None:
        from bnaudit.diagnose.implementation import Diagnosed, diagnose, implementations

        run = self.run

        def task(paths: list[PathInfo]) -> Diagnosed:
            return diagnose(self._executor, run, paths, self._progress)

        def failing(paths: list[PathInfo]) -> int:
            return sum(m.exceeds() for m in run.measurements if any(m.path == p.name for p in paths))

        answers = list(self._each(DIAGNOSIS, task, sorted(implementations(run), key=failing, reverse=True)))
        self._add([m for answer in answers for m in answer.measurements])
        filing = filed([found for answer in answers for found in answer.diagnoses])
        self._change(**filing._asdict())

    def measure_workloads(self, earlier: Sequence[Measurement] = ()) -> None:
        """Measure and time each layer, one call at a time since they would slow each other.

        `earlier` are the timed cases of a run that this one imitates. They set the thread counts.
        """
        plan, cores = self._plan, min((int(e["cores"]) for e in self._run.environments.values()), default=1)
        counts = {m.threads for m in earlier} or ({plan.threads} if plan.pins_threads else {1, cores})
        layers = [
            (workload.name, workloads.values_of(workload, shape, *kind, plan))
            for workload in plan.workloads
            for shape in workload.layers
            for kind in self._kinds()
        ]
        jobs = [self._timed(name, self._layer_calls(values, sorted(counts))) for name, values in layers]
        # Timed cases of a run that has no workloads count toward a verdict like any other.
        for m in {(m.recipe, m.threads): m for m in earlier if m.recipe.values != TRAINED}.values():
            jobs.append(self._timed(m.series, ((path, m.recipe, m.threads) for path in self._paths)))
        jobs = [job for job in self._share(jobs) if job.calls and self._fits(job)]
        for measurements in self._progress.track(WORKLOADS, map(self._executor.measure, jobs), len(jobs)):
            self._add(measurements)

    def _layer_calls(self, values: Recipe, counts: Sequence[int]) -> Iterator[tuple[PathInfo, Recipe, int]]:
        # Beside a path that has no backward pass, the others are timed without theirs too.
        passes = {path.backward for path in self._paths if values.dtype not in path.unavailable}
        for path, mode in product(self._paths, AUTOGRAD_MODES[: len(passes)]):
            for recipe in workloads.in_layouts(values.but(autograd=mode), path, self._plan):
                yield from (
                    (path, recipe, n) for n in (counts if path.device == "cpu" else [self._plan.threads])
                )

    def _timed(self, series: str, wanted: Iterable[tuple[PathInfo, Recipe, int]]) -> Job:
        # The count is part of the recipe, so that diagnosis and replay use it too.
        calls = (
            Call(path.name, recipe.but(threads=0 if threads == self._plan.threads else threads))
            for path, recipe, threads in wanted
            if path.accepts(recipe)
        )
        return Job(tuple(calls), self._plan.threads, "timing", series, twice=False)

    def _fits(self, job: Job) -> bool:
        recipe = job.calls[0].recipe
        if why := why_no_room(recipe.shape, [recipe.dtype], ()):
            named = {
                workloads.STEPS: "A stepped-up layer",
                huge_cases.SERIES: "The case of over 2³¹ elements",
            }
            self._remark(f"{named.get(job.series, f'A layer of {job.series}')} was not run: {why}.")
        return not why

    def spot_check(self) -> None:
        from bnaudit.measure.spot_check import spot_check

        if OPS[self._plan.op].has_reference:  # whose formula mpmath does not have
            return
        self._progress.start("checking the reference")
        measured = [m for m in self._measurements if m.outputs] or self._measurements[:1]
        self._change(spot_check=spot_check((m.recipe for m in measured), self._preset.spot_checks))
