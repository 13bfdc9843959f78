"""Recipes in, measurements out: in this process, in workers, or on a cluster."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bnaudit.errors import DEFAULT_TIMEOUT, InputError
from bnaudit.executor.base import Call, Executor, Job, Observation
from bnaudit.executor.routing import Supervisor
from bnaudit.executor.worker_pool import WorkerPool
from bnaudit.paths.importing import folder_of
from bnaudit.paths.user.interpreter import is_interpreted
from bnaudit.results.tally import grouped

if TYPE_CHECKING:
    from bnaudit.paths.base import KernelPath

__all__ = ["Call", "Executor", "Job", "Observation", "Supervisor", "open_executor"]


def open_executor(
    paths: "Sequence[str | KernelPath]",
    *,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    scheduler: str = "",
) -> Supervisor:
    """Start whatever runs these paths.

    A path given as text (a registered name, FILE.py:NAME or MODULE:NAME) runs in `jobs` workers, or on the
    cluster. One given as an object runs in this process, unless it is `isolated`.
    """
    sources = [
        p if isinstance(p, str) else p.source or p.name for p in paths if isinstance(p, str) or p.isolated
    ]
    here = [p for p in paths if not isinstance(p, str) and not p.isolated]
    parts: list[Executor] = []
    if scheduler and here:
        raise InputError(f"a cluster cannot import {here[0].name}; define it at the top level of a module")
    # Two folders may each have a module `impl`, and interpreting one Triton kernel interprets them all.
    for group in grouped(sources, lambda source: (folder_of(source), is_interpreted(source))).values():
        if scheduler:
            from bnaudit.executor.dask_cluster import Cluster

            parts.append(Cluster(scheduler, group, timeout))
        else:
            pool = WorkerPool(group, jobs, timeout)
            pool.start()
            parts.append(pool)
    if here:
        from bnaudit.executor.in_process import InProcess

        parts.append(InProcess(here))
    return Supervisor(parts, max((part.slots for part in parts), default=1))
