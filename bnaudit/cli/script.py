"""Running a user's script in this process, as `python SCRIPT` would."""

import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    """An import hook. The script must import torch itself, since it may first set OMP_NUM_THREADS."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, specs), None)) and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                self._then()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(name: str, then: Callable[[], object]) -> Iterator[None]:
    if name in sys.modules:
        then()
    sys.meta_path.insert(0, hook := _AfterImport(name, then))
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


def run_script(script: str, arguments: Sequence[str], *, as_module: bool) -> None:
    before = sys.argv, list(sys.path)
    sys.argv = [script, *arguments]
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(script))
    try:
        if as_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    finally:
        sys.argv, sys.path[:] = before


def report_ending(error: BaseException) -> int:
    """Say what Python would of this exception, and return the status that it would end with."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("bnaudit.cli", "runpy")):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
