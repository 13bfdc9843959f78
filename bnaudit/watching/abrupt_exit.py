"""Getting a last word when a process ends without unwinding: by os._exit, os.exec*, SIGTERM or SIGHUP.

Other signals are left alone. A handler in Python does not run while a call hangs, which is what SIGALRM and
SIGQUIT are sent for.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

# It is given the status and what cut the run off, if anything did. It returns the status to exit with.
Callback = Callable[[int, str], int]

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_LOW_LEVEL = signal._signal  # type: ignore[attr-defined]  # what the module signal calls, however it is imported
_real_exit, _real_signal, _real_getsignal = os._exit, _LOW_LEVEL.signal, _LOW_LEVEL.getsignal
_callbacks: list[Callback] = []
_patches = ExitStack()


def _exit(status: int) -> NoReturn:
    try:
        while _callbacks:
            status = _callbacks.pop()(status, "")
    finally:
        _real_exit(status)


def _exec(real: Callable[..., NoReturn], program: str, *arguments: Any, **keywords: Any) -> NoReturn:
    """The status will be the new program's. os.execvp tries each folder, and most tries fail."""
    while _callbacks and (isinstance(program, int) or os.access(program, os.X_OK)):
        _callbacks.pop()(0, "os.exec")
    real(program, *arguments, **keywords)


def _on_signal(number: int, frame: FrameType | None) -> None:
    for each in _SIGNALS:  # a closing terminal sends two
        _real_signal(each, _LOW_LEVEL.SIG_IGN)
    try:
        while _callbacks:
            _callbacks.pop()(-number, signal.Signals(number).name)
    finally:
        _real_signal(number, _LOW_LEVEL.SIG_DFL)
        signal.raise_signal(number)


def _as_default(handler: Any) -> Any:
    """Our handler passes for the default one, since libraries install their own only where they find that."""
    return _LOW_LEVEL.SIG_DFL if handler is _on_signal else handler


def _set_handler(number: int, handler: Any) -> Any:
    is_ours = number in _SIGNALS and handler == _LOW_LEVEL.SIG_DFL
    return _as_default(_real_signal(number, _on_signal if is_ours else handler))


def _restore_default(number: int) -> None:
    if _real_getsignal(number) is _on_signal:
        _real_signal(number, _LOW_LEVEL.SIG_DFL)


def _install() -> None:
    for number in _SIGNALS:
        if _real_getsignal(number) == _LOW_LEVEL.SIG_DFL:
            _real_signal(number, _on_signal)
        _patches.callback(_restore_default, number)
    for module, name, ours in (
        (os, "_exit", _exit),
        (os, "execv", partial(_exec, os.execv)),
        (os, "execve", partial(_exec, os.execve)),
        (_LOW_LEVEL, "signal", _set_handler),
        (_LOW_LEVEL, "getsignal", lambda number: _as_default(_real_getsignal(number))),
    ):
        _patches.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, ours)


def _leave_to_the_parent() -> None:
    _callbacks.clear()
    _patches.close()


os.register_at_fork(after_in_child=_leave_to_the_parent)


@contextmanager
def before_abrupt_exit(callback: Callback) -> Iterator[None]:
    """Call back if the process ends so within the block. The innermost block's callback comes first."""
    installs = os._exit is not _exit and threading.current_thread() is threading.main_thread()
    if installs:
        _install()
    _callbacks.append(callback)
    try:
        yield
    finally:
        if callback in _callbacks:
            _callbacks.remove(callback)
        if installs:
            _patches.close()
