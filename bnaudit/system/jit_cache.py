"""The disk cache of compiled code: always writable, filled by one process, and never stale."""

import gc
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from filelock import FileLock

_CONFIGURING = threading.Lock()  # numba's cache folder is a setting of the whole process


def _ingredients(module: ModuleType, seen: set[str]) -> Iterator[bytes]:
    """A module's source and constants, and those of bnaudit's modules that it calls into."""
    seen.add(module.__name__)
    yield Path(str(module.__file__)).read_bytes()
    for name, value in sorted(vars(module).items()):
        if isinstance(value, int | float | tuple) or (is_dataclass(value) and not isinstance(value, type)):
            yield f"{name}={value!r}".encode()
        elif isinstance(value, ModuleType) or callable(value):
            home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
            if home.startswith("bnaudit.") and home not in seen:
                yield from _ingredients(sys.modules[home], seen)


def fingerprint(function: Callable[..., Any]) -> str:
    """Name all that is compiled into the function.

    numba notices an edit to the function's own file, but not to a callee's, nor to an imported constant.
    """
    return hashlib.sha256(b"\0".join(_ingredients(sys.modules[function.__module__], set()))).hexdigest()[:12]


def _folder(name: str) -> str | None:
    """A folder of this name in the first place that the user owns and can write to."""
    roots = (
        os.environ.get("NUMBA_CACHE_DIR"),
        os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bnaudit"),
        os.path.join(tempfile.gettempdir(), f"bnaudit-{os.getuid()}"),
    )
    for root in filter(None, roots):
        folder = os.path.join(root, name)
        try:
            os.makedirs(root, mode=0o700, exist_ok=True)
            os.makedirs(folder, mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        if os.stat(root).st_uid == os.getuid():  # the cache holds code, so never use somebody else's
            return folder
    return None


def compiled(function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any) -> Any:
    """Compile the function for arguments like these, or load it. Other processes wait, and then load it."""
    folder = _folder(fingerprint(function))
    with _CONFIGURING:
        before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder or ""
        try:
            dispatcher = numba.njit(cache=bool(folder), **options)(function)
        finally:
            numba.config.CACHE_DIR = before
    with ExitStack() as stack:
        if folder:
            with suppress(OSError):  # without a lock, the work is only done twice
                stack.enter_context(FileLock(f"{folder}/{function.__name__}.lock"))
        if gc.isenabled():  # it would take a tenth of the time
            gc.disable()
            stack.callback(gc.enable)
        dispatcher.compile(tuple(map(numba.typeof, arguments)))
    return dispatcher
