"""The executor for kernels that exist only in this process: closures, lambdas and notebook cells."""

import threading
from collections.abc import Sequence

from bnaudit.executor.base import Executor, Job, Observation
from bnaudit.executor.measuring import Measurer
from bnaudit.paths.base import KernelPath
from bnaudit.results import PathInfo
from bnaudit.system.machine import keeping_subnormals


class InProcess(Executor):
    def __init__(self, paths: Sequence[KernelPath]) -> None:
        self._paths = paths
        self._measurer = Measurer({path.name: path for path in paths})
        self._lock = threading.Lock()  # torch's thread count belongs to the whole process

    def describe(self, dtypes: Sequence[str], op: str = "") -> list[PathInfo]:
        return [path.for_op(op).info(tuple(dtypes)) for path in self._paths]

    def observe(self, job: Job) -> list[Observation]:
        with self._lock, keeping_subnormals():
            return list(self._measurer.run(job))

    def close(self) -> None:
        pass
