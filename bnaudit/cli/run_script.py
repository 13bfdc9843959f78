"""Running a user's script in this process, as `python SCRIPT` would, to the end of its last exit handler."""

import atexit
import builtins
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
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
    """Make it `__main__` for good, since its threads and exit handlers may pickle its classes."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    file = os.path.join(os.getcwd(), script)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(file))
    if as_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(file):  # a folder or a zip file
        sys.path[0] = file
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        content = main.__loader__.get_data(file)  # type: ignore[union-attr]
        code = pkgutil.read_code(io.BytesIO(content)) or compile(content, file, "exec", dont_inherit=True)
        exec(code, vars(main))


def finish_script() -> None:
    """Wait for its threads and run its exit handlers, as the interpreter would only after we had returned."""
    for module in ("concurrent.futures.thread", "concurrent.futures.process"):
        import_module(module)  # our own libraries may yet need these, which cannot be loaded after this
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def report_ending(error: BaseException) -> int:
    """Say what Python would of this exception, and return the status that it would end with."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("bnaudit.cli", "runpy")):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
