"""The program that a worker process runs. bnaudit.executor.worker_pool is the other end of its connection."""

import faulthandler
import fcntl
import gc
import mmap
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from bnaudit.cases.recipe import Recipe
from bnaudit.errors import InputError
from bnaudit.executor.base import Job
from bnaudit.executor.worker_process import ENTERED


def _die_with_parent(lifeline: int) -> None:
    """Have the system kill this process group when the parent's end of the pipe closes.

    That needs no Python code to run here, so it works while a kernel hangs with the GIL held.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        if not os.read(lifeline, 1):  # it closed before we listened
            os._exit(0)


class _Server:
    def __init__(self, connection: Connection, clock: int, sources: Sequence[str], slot: int) -> None:
        import torch

        from bnaudit.executor.measuring import Measurer
        from bnaudit.paths import resolve

        self._connection, self._clock = connection, mmap.mmap(clock, ENTERED.size)
        self._announced: set[str] = set()
        self._paths = []
        for source in sources:
            with self._foreign_code():
                self._paths.append(resolve(source))
        self._measurer = Measurer({path.name: path for path in self._paths}, self._foreign_code)
        torch.set_num_threads(1)
        torch.set_flush_denormal(False)  # importing a kernel may have turned it on
        if any(path.device == "cuda" for path in self._paths) and torch.cuda.is_available():
            torch.cuda.set_device(slot % torch.cuda.device_count())
        gc.freeze()  # or every full collection would walk all of torch and numba

    @contextmanager
    def _foreign_code(self) -> Iterator[None]:
        """Mark the user's code. The time limit, and the blame for a death, apply only in here."""
        self._clock[:] = ENTERED.pack(time.monotonic())
        try:
            yield
        finally:
            self._clock[:] = ENTERED.pack(0)

    def describe(self, request: tuple[tuple[str, ...], str]) -> Any:
        dtypes, op = request
        return [path.for_op(op).info(dtypes) for path in self._paths]

    def run(self, job: Job) -> None:
        observations = self._measurer.run(job)
        for call in job.calls:
            if call.path not in self._announced:
                self._announced.add(call.path)
                self._connection.send(("environment", (call.path, self._measurer.environment(call.path))))
            self._connection.send(("observed", next(observations)))


def main() -> None:
    channel, lifeline, clock, slot = map(int, sys.argv[1:])
    del sys.argv[1:]  # a kernel's file may parse its arguments when imported
    _die_with_parent(lifeline)
    os.set_inheritable(channel, False)
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, server = Connection(channel), None
    gc.disable()  # imports make no garbage worth the search
    with suppress(Exception):  # at once, while the parent talks to another worker; a failure comes up again
        import_module("bnaudit.executor.measuring")
        # Either loads numba's own parts. On a first run, the two are compiled side by side.
        if slot % 2:
            import_module("bnaudit.measure.scorer").warm_up()
        else:
            import_module("bnaudit.inputs").expand(Recipe())
    gc.enable()
    with suppress(EOFError, ConnectionError):
        while True:
            request, argument = pickle.loads(connection.recv_bytes())
            try:
                if server is None:
                    server, answer = _Server(connection, clock, argument, slot), None
                else:
                    answer = getattr(server, request)(argument)
                connection.send(("done", answer))
            except InputError as error:
                connection.send(("input_error", str(error)))
            except MemoryError:
                connection.send(
                    ("input_error", "a case did not fit in memory; try fewer --jobs or a smaller --shape")
                )
            except Exception:
                connection.send(("bug", traceback.format_exc()))
    os._exit(0)
