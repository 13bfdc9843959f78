"""The executor that runs kernels in worker processes, so that no crash or hang ends the audit."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import LifoQueue

from bnaudit.errors import DEFAULT_TIMEOUT, InputError
from bnaudit.executor.base import Executor, ExecutorClosedError, Job, Observation
from bnaudit.executor.worker_process import WorkerDiedError, WorkerProcess
from bnaudit.results import Measurement, PathInfo
from bnaudit.results.plan import Environment

_LEAST_IMPORT_TIMEOUT = 120.0  # a short --timeout is meant for calls, and imports can be slow


@dataclass
class _Slot:
    number: int
    process: WorkerProcess | None = None
    loaded: bool = False


class WorkerPool(Executor):
    """Worker processes that run paths.

    `sources` are registered names, FILE.py:NAME or MODULE:NAME. Only the workers import them.
    """

    def __init__(self, sources: Sequence[str], slots: int = 1, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.slots, self._sources, self._timeout = slots, tuple(sources), timeout
        self._all = [_Slot(number) for number in range(slots)]
        self._idle: LifoQueue[_Slot] = LifoQueue()
        for slot in reversed(self._all):
            self._idle.put(slot)
        self._lock, self._closed = threading.Lock(), False
        self._environments: dict[str, tuple[str, Environment]] = {}

    def describe(self, dtypes: Sequence[str], op: str = "") -> list[PathInfo]:
        with self._borrowed() as slot:
            try:
                *_, (_, answer) = self._ready(slot).ask("describe", (tuple(dtypes), op), self._timeout)
            except WorkerDiedError as death:
                raise InputError(
                    f"a worker {death.how} while probing the paths: {_last_line(death)}"
                ) from None
        paths: list[PathInfo] = answer
        return paths

    def observe(self, job: Job) -> list[Observation]:
        """Run the job, but stop after a call that kills its worker: the caller decides whether to go on."""
        observations: list[Observation] = []
        with self._borrowed() as slot:
            for is_retry in (False, True):
                try:
                    self._run(slot, replace(job, calls=job.calls[len(observations) :]), observations)
                    break
                except WorkerDiedError as death:
                    self._discard(slot)
                    if len(observations) == len(job.calls):
                        break
                    # A death in our own code may be the doing of an earlier call, or of the system.
                    if death.in_foreign_code or is_retry:
                        observations.append(self._crashed(job, len(observations), death))
                        break
        return observations

    def _run(self, slot: _Slot, job: Job, observations: list[Observation]) -> None:
        for kind, content in self._ready(slot).ask("run", job, self._timeout, len(job.calls)):
            if kind == "environment":
                self._environments[content[0]] = content[1]
            elif kind == "observed":
                if content.spoils_device:
                    observations.append(replace(content, measurement=content.measurement.but(fatal=True)))
                    self._discard(slot)
                    return
                observations.append(content)

    def _crashed(self, job: Job, index: int, death: WorkerDiedError) -> Observation:
        path, recipe = job.calls[index]
        key, environment = self._environments.get(path, ("", {}))
        when = "" if death.in_foreign_code else ", twice, while this case was being built or judged"
        message = f"{death.output}\nThe worker {death.how}{when}".lstrip()
        crashed = Measurement(path, recipe, "crashed", message=message, environment=key, fatal=True)
        return Observation(
            crashed.but(threads=job.threads_for(recipe), stage=job.stage, series=job.series), environment
        )

    @contextmanager
    def _borrowed(self) -> Iterator[_Slot]:
        slot = self._idle.get()
        try:
            yield slot
        except BaseException:
            self._discard(slot)  # it may be in the middle of an answer
            raise
        finally:
            if self._closed:
                self._discard(slot)
            self._idle.put(slot)
        if self._closed:
            raise ExecutorClosedError

    def _ready(self, slot: _Slot) -> WorkerProcess:
        with self._lock:
            if self._closed:
                raise ExecutorClosedError
            process = slot.process = slot.process or WorkerProcess(slot.number)
        if not slot.loaded:
            try:
                for _ in process.ask("load", self._sources, max(self._timeout, _LEAST_IMPORT_TIMEOUT)):
                    pass
            except WorkerDiedError as death:
                if self._closed:
                    raise ExecutorClosedError from None
                own = [source for source in self._sources if ":" in source]
                doing = f"importing {', '.join(own)}" if death.in_foreign_code and own else "starting"
                raise InputError(f"a worker {death.how} while {doing}: {_last_line(death)}") from None
            slot.loaded = True
        return process

    def start(self) -> None:
        """Start every worker now, so that their imports overlap."""
        with self._lock:
            for slot in self._all:
                slot.process = slot.process or WorkerProcess(slot.number)

    def _discard(self, slot: _Slot) -> None:
        with self._lock:
            process, slot.process, slot.loaded = slot.process, None, False
        if process:
            process.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for slot in self._all:
                if slot.process:
                    slot.process.kill()  # a thread that has borrowed it then wakes, and gives it back
        for slot in [self._idle.get() for _ in self._all]:
            self._discard(slot)
            self._idle.put(slot)


def _last_line(death: WorkerDiedError) -> str:
    return death.output.rpartition("\n")[2].strip() or "it printed nothing"
