"""The executor for a Dask cluster. Each Dask worker keeps a WorkerPool, which handles crashes."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from bnaudit.errors import InputError
from bnaudit.executor.base import Executor, Job, Observation
from bnaudit.executor.worker_pool import WorkerPool
from bnaudit.results import PathInfo
from bnaudit.system.extras import require

_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60

_pools: dict[str, WorkerPool] = {}  # in a Dask worker, by sweep
_pools_lock = threading.Lock()


_Sweep = tuple[str, tuple[str, ...], float, tuple[tuple[str, ...], str]]  # the last is the dtypes and the op


def _on_worker(sweep: _Sweep, job: Job | None) -> Any:
    from distributed import get_worker

    token, sources, timeout, probe = sweep
    with _pools_lock:
        is_new = token not in _pools
        if is_new:
            _pools[token] = WorkerPool(sources, get_worker().state.nthreads, timeout)
        pool = _pools[token]
        described = pool.describe(*probe) if is_new or job is None else None
    return described if job is None else pool.observe(job)


def _release(token: str) -> None:
    if pool := _pools.pop(token, None):
        pool.close()


class Cluster(Executor):
    def __init__(self, address: str, sources: Sequence[str], timeout: float) -> None:
        distributed = require("distributed", "dask", "--scheduler")
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            self._client.close()
            raise InputError(
                f"the Dask scheduler at {address} got no worker in {_WORKER_SECONDS} s"
            ) from None
        self.slots = 2 * sum(self._client.nthreads().values())  # twice, to hide the round trips
        self._sweep: _Sweep = (uuid.uuid4().hex, tuple(sources), timeout, ((), ""))

    def _remotely(self, job: Job | None) -> Any:
        # Bound in a partial, or Dask would take the tuples inside for a task graph of its own.
        return self._client.submit(partial(_on_worker, self._sweep, job), pure=False).result()

    def describe(self, dtypes: Sequence[str], op: str = "") -> list[PathInfo]:
        self._sweep = (*self._sweep[:3], (tuple(dtypes), op))
        return list(self._remotely(None))

    def observe(self, job: Job) -> list[Observation]:
        return list(self._remotely(job))

    def close(self) -> None:
        with suppress(OSError):
            self._client.run(_release, self._sweep[0], on_error="ignore")
        self._client.close()
