"""A sweep from start to end."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime

from bnaudit import paths as registry
from bnaudit import store
from bnaudit.engine.capacity import workers_for
from bnaudit.engine.first_calls import first_calls
from bnaudit.engine.merging import difference
from bnaudit.engine.request import SweepRequest, cases_digest, cases_of, points_of
from bnaudit.engine.stages import STAGES, RunBuilder
from bnaudit.errors import InputError
from bnaudit.executor import Supervisor, open_executor
from bnaudit.inputs.grid import grid
from bnaudit.norms.ops import OPS
from bnaudit.paths.base import KernelPath
from bnaudit.paths.importing import file_digest, folder_of
from bnaudit.paths.user.interpreter import is_interpreted
from bnaudit.results import Plan, RunData
from bnaudit.system.machine import keeping_subnormals
from bnaudit.system.progress import Progress


@keeping_subnormals()
def sweep(request: SweepRequest, progress: Progress | None = None, *, in_workers: bool = True) -> RunData:
    """Run every stage of a sweep, and store it if the request names a folder.

    Without `in_workers`, only paths that need a worker get one, unless the request asks for jobs.
    """
    started, progress = time.monotonic(), progress or Progress()
    with ExitStack() as stack:
        folder = None
        if request.out:
            folder = stack.enter_context(
                store.RunFolder(request.out, overwrite=request.overwrite, resume=request.resume)
            )
        earlier = store.read_run(folder.path) if folder and request.resume and folder.holds_a_run else None
        if earlier and (edited := _edited_module(earlier)):
            raise InputError(
                f"cannot resume {request.out}: {edited} has changed since; sweep again with --overwrite"
            )
        model = store.read_run(request.like) if request.like else None
        plan = _planned(request, earlier, model)
        shard = request.chosen_shard() or (earlier.shard if earlier else None)
        executor = stack.enter_context(_executor(request, plan, request.paths(earlier or model), in_workers))
        progress.start("starting")
        points = points_of(model, plan) if model else grid(plan)  # while the workers start
        is_open = request.kernel is not None and not (request.op or earlier or model)
        if is_open and (own := executor.own_plan(plan)).op != plan.op:
            plan = own if OPS[own.op].has_reference else _planned(replace(request, op=own.op), None, None)
            points = grid(plan)
            if OPS[own.op].has_reference and "workloads" in plan.named:
                raise InputError("a kernel with a reference has no workloads; give its sizes with --shape")
        tried = [
            first_calls(executor, path, plan, points) for path in executor.describe(plan.dtypes, plan.op)
        ]
        paths = tuple(first.path for first in tried)
        run = RunData(
            plan,
            paths,
            tuple(target for path in paths for target in plan.targets(path)),
            shard=shard,
            command=request.command,
            strictness=request.strictness or (earlier.strictness if earlier else None),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        if earlier:
            if why := difference(earlier, run) or ("their shards differ" if earlier.shard != shard else ""):
                raise InputError(f"cannot resume {request.out} with these options: {why}")
            if earlier.complete:
                return replace(earlier, strictness=run.strictness)
            run = _continued(earlier, run)
        if folder:
            folder.begin(run)
        builder = stack.enter_context(closing(RunBuilder(run, executor, folder, progress)))
        builder.take(tried)
        # On a GPU the real layers come first, since its time may run out or the grid's odd cases end a path.
        if has_steps := not plan.like and builder.measure_steps():
            builder.measure_workloads()
            builder.finish_measuring()
        progress.stages = list(STAGES)
        builder.measure_grid(points)
        if not plan.like and not plan.shapes:
            builder.search()
        if not has_steps:
            builder.measure_workloads(cases_of(model, plan, timed=True) if model else ())
        builder.begin_diagnosis()
        builder.finish_measuring()
        builder.diagnose()
        builder.advise()
        builder.spot_check()
        run = replace(builder.run, complete=True, seconds=round(time.monotonic() - started, 1))
        if folder:
            folder.finish(run)
    return run


def _edited_module(run: RunData) -> str:
    """A file of the user's that a kernel of the run loaded, and that is no longer the same."""
    files = ((file, digest) for path in run.paths for file, digest in path.modules.items())
    # One that is not here may be on a cluster's workers, or have moved. Its kernel's load then compares it.
    return next((file for file, digest in files if file_digest(file) not in ("", digest)), "")


def _planned(request: SweepRequest, earlier: RunData | None, model: RunData | None) -> Plan:
    basis = earlier or model
    plan = request.with_workloads(request.plan(basis.plan if basis else None), is_inherited=bool(basis))
    if model is None:
        if plan.like:
            raise InputError("this run took its cases from another, so resuming it needs the same --like")
        return plan
    if not model.whole:
        raise InputError(
            f"{request.like} is not a whole run, so --like would cover too little; resume or merge it first"
        )
    return plan.but(like=cases_digest(points_of(model, plan)))


def _executor(
    request: SweepRequest, plan: Plan, paths: Sequence[str | KernelPath], in_workers: bool
) -> Supervisor:
    if request.scheduler:
        sources = [path if isinstance(path, str) else path.source or path for path in paths]
        return open_executor(sources, timeout=request.timeout, scheduler=request.scheduler)
    jobs = workers_for(plan, request.jobs)
    if request.jobs:
        paths = [path if isinstance(path, str) else path.source or path for path in paths]
    elif not in_workers:
        paths = [
            path
            if folder_of(path) or is_interpreted(path)
            else registry.guarded(registry.resolve(path), plan.op)
            for path in paths
        ]
        jobs = 1
    return open_executor(paths, jobs=jobs, timeout=request.timeout)


def _continued(earlier: RunData, fresh: RunData) -> RunData:
    """Keep the grid's results. The later stages depend on all of them, so they start again."""
    kept = tuple(m for m in earlier.measurements if m.stage == "grid")
    return replace(
        fresh,
        paths=tuple(p.but(modules=earlier.path_info(p.name).modules | p.modules) for p in fresh.paths),
        measurements=kept,
        environments=earlier.environments,
        command=earlier.command,
        created=earlier.created,
    )
