"""One worker process, seen from its parent."""

import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from bnaudit.errors import InputError

# The worker searches where this process does, so it finds the same bnaudit and the same kernels.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from bnaudit.executor.worker_main import main; main()"
)
_TUNING = {
    # Or glibc would hand each large tensor back to the system, and fault it in again for the next case.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # still larger ones then fault in as huge pages
    "OMP_WAIT_POLICY": "passive",  # idle threads would spin on the cores that the other workers need
}
_LOG_LIMIT = 1 << 20
_LOG_TAIL = 3000
_POLL_MILLISECONDS = 250
_FEW_CALLS, _MOST_UNREAD, _QUICKEST_CALL = 4, 48, 3e-4  # the last in seconds
# When the worker entered foreign code, or 0. It is kept in a shared file, as a message would wake the parent.
ENTERED = struct.Struct("d")


class WorkerDiedError(Exception):
    def __init__(self, how: str, output: str, in_foreign_code: bool) -> None:
        super().__init__(how)
        self.how, self.output, self.in_foreign_code = how, output, in_foreign_code


class WorkerProcess:
    """A running worker. Its output goes to a temporary file, so that a kernel's prints never reach ours."""

    def __init__(self, slot: int) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed in close())
        self._connection = Connection(ours.detach())
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._clock = tempfile.TemporaryFile()  # noqa: SIM115
        self._clock.truncate(ENTERED.size)
        arguments = [
            json.dumps([os.path.abspath(folder) for folder in sys.path]),
            theirs.fileno(),
            lifeline,
            self._clock.fileno(),
            slot,
        ]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
                env=_TUNING | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(theirs.fileno(), lifeline, self._clock.fileno()),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        finally:
            theirs.close()
            os.close(lifeline)

    def ask(
        self, request: str, argument: object, timeout: float, calls: int = 0
    ) -> Iterator[tuple[str, Any]]:
        """The worker's messages, ending with ("done", answer). `timeout` bounds each stay in foreign code."""
        if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
            self._log.truncate(0)
        logged = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((request, argument))
            while True:
                # To wake this thread for each of many small calls would cost the worker a tenth of its time.
                if calls > _FEW_CALLS and not self._poller.poll(0):
                    time.sleep(min(calls, _MOST_UNREAD) * _QUICKEST_CALL)
                calls -= 1
                # Polled, since a kernel's own child can hold the connection open after the worker has died.
                while not self._poller.poll(_POLL_MILLISECONDS):
                    if (entered := self._entered()) and time.monotonic() > entered + timeout:
                        raise self._hung(timeout, logged)
                    if self._process.poll() is not None and not self._poller.poll(0):
                        raise EOFError
                kind, content = self._connection.recv()
                if kind == "input_error":
                    raise InputError(content)
                if kind == "bug":
                    raise RuntimeError(f"in a worker:\n{content}")
                yield kind, content
                if kind == "done":
                    return
        except (EOFError, OSError):
            raise WorkerDiedError(self._how_it_ended(), self._output(logged), bool(self._entered())) from None

    def _entered(self) -> float:
        return float(ENTERED.unpack(os.pread(self._clock.fileno(), ENTERED.size, 0))[0])

    def _hung(self, timeout: float, logged: int) -> WorkerDiedError:
        self._process.send_signal(signal.SIGABRT)  # faulthandler then prints where it was
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return WorkerDiedError(f"timed out after {timeout:g} s", self._output(logged), True)

    def _how_it_ended(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return f"was killed by {name}{', which usually means out of memory' if name == 'SIGKILL' else ''}"

    def _output(self, start: int) -> str:
        text = os.pread(
            self._log.fileno(), _LOG_LIMIT, max(start, os.fstat(self._log.fileno()).st_size - _LOG_LIMIT)
        )
        return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()[-_LOG_TAIL:]

    def kill(self) -> None:
        """Kill the worker. Any thread may call this."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # whatever the kernel started, too
        self._process.wait()
        self._connection.close()
        self._log.close()
        self._clock.close()
        os.close(self._lifeline)
