"""The one interface to running kernels: a job goes in, and measurements come out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from bnaudit.cases.recipe import Recipe
from bnaudit.results import Measurement, PathInfo
from bnaudit.results.declarations import Options
from bnaudit.results.plan import Environment

if TYPE_CHECKING:
    from bnaudit.cases.case import CallSource, Case, Expected
    from bnaudit.floats.arrays import Array

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Call(NamedTuple):
    path: str
    recipe: Recipe


@dataclass(frozen=True)
class Job:
    """Calls to make in order. Neighbours that differ only in path or strides share their reference."""

    calls: tuple[Call, ...]
    threads: int = 1
    stage: str = "grid"
    series: str = ""
    values: "Case | None" = None  # contiguous tensors to use in place of the recipes' own
    keep_outputs: bool = False
    twice: bool = True  # call again on small cases, to see whether the first call left something behind
    timed: bool = False  # on the CPU too. A GPU's workloads always are
    workaround: str = ""  # a key of bnaudit.paths.workarounds.CHANGES, to make before each call
    on_torch: bool = False  # PyTorch's own kernel stands in for each path, on the path's device
    declared: Options = ()  # of bnaudit.kernel, to try in place of a kernel's own
    as_source: bool = False  # call no kernel, and give the arguments of one that has a reference as Python

    def threads_for(self, recipe: Recipe) -> int:
        return recipe.threads or self.threads


@dataclass(frozen=True)
class Observation:
    measurement: Measurement
    environment: Environment = field(default_factory=dict)
    arrays: "dict[str, Array]" = field(default_factory=dict)  # only with Job.keep_outputs
    modules: dict[str, str] = field(default_factory=dict)  # as PathInfo.modules, whenever there are more
    changed: tuple[str, ...] = ()  # the inputs that the call changed
    spoils_device: bool = False  # after an error, a CUDA context may fail every later call
    # Of a call that failed: what looks wrong with the kernel's signature or return value.
    signature_mismatch: str = ""
    # With Job.keep_outputs, from a user's reference.
    expected: "dict[str, Expected]" = field(default_factory=dict)
    source: "CallSource | None" = None  # with Job.as_source


class Executor(ABC):
    """Runs jobs. Any number of threads may use one at once; `slots` of them make progress."""

    slots = 1

    @abstractmethod
    def describe(self, dtypes: Sequence[str], op: str = "") -> list[PathInfo]:
        """Probe the executor's paths where they will run. With no `op`, each computes its own."""

    @abstractmethod
    def observe(self, job: Job) -> list[Observation]:
        """One observation for each call, unless its path has been given up on."""

    @abstractmethod
    def close(self) -> None: ...

    def measure(self, job: Job) -> list[Measurement]:
        return [observation.measurement for observation in self.observe(job)]

    def each(self, task: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """Run tasks that use this executor, enough at a time to keep it busy. Answers come as they finish."""
        if self.slots == 1:
            yield from map(task, items)
            return
        waiting, threads = iter(items), 2 * self.slots
        pool = ThreadPoolExecutor(threads)
        try:
            running = {pool.submit(task, item) for item in islice(waiting, threads)}
            while running:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                running |= {pool.submit(task, item) for item in islice(waiting, len(finished))}
                yield from (future.result() for future in finished)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # closing the executor ends whatever still runs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ExecutorClosedError(RuntimeError):
    """Raised in threads that were still at work when the executor was closed."""
