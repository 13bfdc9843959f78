"""The stages of a sweep. Each adds to the run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock, Semaphore
from typing import TYPE_CHECKING, Any, TypeVar

from bnaudit.diagnose.write_up.merging import filed
from bnaudit.engine.backlog import Backlog
from bnaudit.engine.capacity import how_many_fit, why_no_room
from bnaudit.engine.first_calls import FirstCalls
from bnaudit.engine.jobs import grid_job, in_batches, layer_jobs, size_of, step_jobs, without
from bnaudit.engine.preview import Preview
from bnaudit.executor import Call, Job, Supervisor
from bnaudit.inputs import further_calls, huge_cases, workloads
from bnaudit.inputs.grid import GridPoint
from bnaudit.inputs.presets import PRESETS
from bnaudit.norms.ops import OPS
from bnaudit.results import Measurement, PathInfo, RunData, Target
from bnaudit.results.declarations import undeclared_limits
from bnaudit.results.measurement import DEVICE_FULL, OF_ANOTHER_CALL
from bnaudit.store import RunFolder
from bnaudit.system.progress import Progress

if TYPE_CHECKING:
    from bnaudit.diagnose.implementation import Investigation

T = TypeVar("T")
Answer = TypeVar("Answer")
STAGES = (
    GRID := "hard inputs",
    DIAGNOSIS := "finding causes",
    SEARCH := "larger and harder inputs",
    MORE_CAUSES := "explaining what those found",
    WORKLOADS := "real networks",
    WRITE_UP := "writing up",
    SPOT_CHECK := "checking the reference",
)
_SMALL, _LARGEST_SIDE_BY_SIDE = 1 << 20, 1 << 30  # elements
_OUT_OF_MEMORY = re.compile("SIGKILL|MemoryError|allocate|out of memory")


def _is_small(m: Measurement) -> bool:
    return m.recipe.elements <= _SMALL and m.stage == "grid"


def _how_many_fit(job: Job) -> int:
    recipe = job.calls[0].recipe
    return how_many_fit(recipe.shape, [recipe.dtype], ())


class RunBuilder:
    """A run in the making.

    `measure_grid` returns once its small cases are done. Its others, the `search` and the workloads go on
    in the background, in that order, until `finish_measuring`.
    """

    def __init__(
        self, run: RunData, executor: Supervisor, folder: RunFolder | None, progress: Progress
    ) -> None:
        self._run, self._executor, self._folder, self._progress = run, executor, folder, progress
        self._plan, self._preset = run.plan, PRESETS[run.plan.preset]
        self._measurements = list(run.measurements)
        self._lock, self._backlog = Lock(), Backlog(executor.slots)
        self._alone: list[Job] = []  # that need all the memory, or would be slowed while they are timed
        self._hard_inputs_left = 0  # the tasks in the backlog that come before the workloads
        self._preview = Preview(executor, progress)
        self._investigations: dict[tuple[str, ...], Investigation] = {}

    def close(self) -> None:
        self._backlog.close()

    @property
    def run(self) -> RunData:
        remarks = tuple(dict.fromkeys((*self._run.remarks, *self._executor.remarks)))
        return replace(self._run, measurements=tuple(self._measurements), remarks=remarks)

    def _change(self, **changes: Any) -> None:
        with self._lock:
            self._run = replace(self._run, **changes)

    def _add(self, measurements: Sequence[Measurement]) -> None:
        with self._lock:
            before, observed = self._run, self._executor.environments
            keys = sorted({m.environment for m in measurements if m.environment} - before.environments.keys())
            loaded = self._executor.modules
            paths = tuple(p.but(modules=loaded.get(p.name, {}) | p.modules) for p in before.paths)
            if keys or paths != before.paths:
                environments = before.environments | {key: observed[key] for key in keys}
                self._run = replace(before, environments=environments, paths=paths)
                if self._folder:
                    self._folder.describe(self._run)
            if self._folder:
                self._folder.append(measurements)
            self._measurements += measurements

    def _measure(self, job: Job) -> None:
        self._add(self._executor.measure(job))

    def _queue(self, jobs: Iterable[Job]) -> None:
        self._backlog.add(partial(self._measure, job) for job in jobs)

    def _follow(self, stage: str, steps: Iterable[None], total: int) -> None:
        for _ in self._progress.track(stage, steps, total):
            self._preview.look_at(self._run, self._measurements)

    def _part(self, holds: Callable[[Measurement], bool]) -> RunData:
        """Later stages go on from a part that is complete, so they do not depend on how far the rest is."""
        run = self.run
        return replace(run, measurements=tuple(filter(holds, run.measurements)))

    def _done(self) -> set[Call]:
        return {Call(m.path, m.recipe) for m in self.run.measurements}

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
        done = self._done()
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
        every = without(self._done(), (grid_job(p, self._paths, self._plan) for p in self._share(points)))
        small = in_batches(job for job in every if size_of(job) <= _SMALL)
        self._queue(small)
        for job in (job for job in every if size_of(job) > _SMALL):
            if size_of(job) <= _LARGEST_SIDE_BY_SIDE or self._plan.shapes:
                self._queue([job])
            elif self._fits(job):
                self._alone.append(job)
        self._follow(GRID, self._backlog.finish(len(small)), len(small))
        self._hard_inputs_left = len(self._backlog)
        self._measure_other_calls(self._part(_is_small).measurements)

    def measure_workloads(self, earlier: Sequence[Measurement] = ()) -> None:
        every = self._share(list(layer_jobs(self._run, self._paths, earlier)))
        for job in (job for job in every if job.calls and self._fits(job)):
            is_timed = job.timed or any(self._run.path_info(call.path).accelerated for call in job.calls)
            if is_timed or _how_many_fit(job) < self._executor.slots:
                self._alone.append(job)
            else:
                self._queue([job])

    def finish_measuring(self) -> None:
        def each_job() -> Iterator[None]:
            yield from self._backlog.finish(len(self._backlog))
            while self._alone:
                job = self._alone.pop(0)
                self._add([m for m in self._executor.measure(job) if not self._ran_out_of_memory(m)])
                yield

        self._follow(WORKLOADS, each_job(), len(self._backlog) + len(self._alone))
        self._measure_other_calls(self._measurements)

    def _measure_other_calls(self, among: Sequence[Measurement]) -> None:
        """Where a kernel broke in a call that only goes with a case, that call becomes a case."""
        declined = [m for m in among if m.message == OF_ANOTHER_CALL]
        calls = {Call(m.path, other) for m in declined for other in further_calls.other_calls(m.recipe)}
        if missing := tuple(sorted(calls - self._done(), key=repr)):
            self._measure(Job(missing, self._plan.threads, "grid", further_calls.SERIES))

    def _ran_out_of_memory(self, m: Measurement) -> bool:
        """What a kernel needs beside its tensors cannot be known beforehand, and is no defect."""
        is_huge = m.recipe.elements > _LARGEST_SIDE_BY_SIDE and m.stage == "grid"
        if is_short := is_huge and m.verdict == "crashed" and bool(_OUT_OF_MEMORY.search(m.message)):
            self._remark(f"{m.path} ran out of memory on the shape {m.recipe.shape}, so that was not tested.")
        return is_short

    def _remark(self, text: str) -> None:
        self._change(remarks=(*self._run.remarks, text))

    def measure_steps(self) -> bool:
        """Returns whether there was any to do."""
        every = without(self._done(), self._share(list(step_jobs(self._run, self._paths))))
        if not (jobs := list(filter(self._fits, every))):
            return False
        room = Semaphore(min(map(_how_many_fit, jobs)))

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
            self._measure(job)
        return True

    def search(self) -> None:
        from bnaudit.engine.search import climb

        alive = {m.target for m in self._part(_is_small).measurements if m.outputs}

        def task(kind: tuple[str, str]) -> None:
            paths = [path for path in self._paths if Target(path.name, *kind) in alive]
            records, tried = climb(self._executor, paths, self._plan, *kind, self._preset.search_examples)
            self._add(records)
            with self._lock:
                self._run = replace(self._run, searched=self._run.searched + tried)

        kinds = [(dtype, params) for dtype in self._plan.dtypes for params in self._plan.params_for(dtype)]
        self._backlog.add(partial(task, kind) for kind in self._share(kinds))
        self._hard_inputs_left = len(self._backlog)

    def _in_each_implementation(
        self, stage: str, run: RunData, step: "Callable[[Investigation, RunData], Answer]"
    ) -> list[Answer]:
        from bnaudit.diagnose.implementation import Investigation, implementations

        def task(paths: list[PathInfo]) -> Answer:
            new = Investigation(self._executor, run.plan, paths, self._progress)
            return step(self._investigations.setdefault(tuple(path.name for path in paths), new), run)

        return list(self._each(stage, task, implementations(run)))

    def begin_diagnosis(self) -> None:
        """On the grid's small cases, and then on all the hard inputs, while what follows is measured."""
        self._in_each_implementation(DIAGNOSIS, self._part(_is_small), lambda own, run: own.begin(run))
        left = self._hard_inputs_left
        self._follow(SEARCH, self._backlog.finish(left), left)
        hard = self._part(lambda m: m.stage != "timing")
        self._in_each_implementation(MORE_CAUSES, hard, lambda own, run: own.begin(run))

    def diagnose(self) -> None:
        answers = self._in_each_implementation(WRITE_UP, self.run, lambda own, run: own.finish(run))
        self._add([m for answer in answers for m in answer.measurements])
        filing = filed([found for answer in answers for found in answer.diagnoses])
        self._change(**filing._asdict())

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
        self._progress.start(SPOT_CHECK)
        measured = [m for m in self._measurements if m.outputs] or self._measurements[:1]
        self._change(spot_check=spot_check((m.recipe for m in measured), self._preset.spot_checks))
