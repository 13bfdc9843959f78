"""Kernels that do to their process what real ones sometimes do. Each is sound where it returns."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import torch
from algorithms import two_pass


def _in_eval(action):
    def kernel(*arguments):
        if not arguments[5]:
            action()
        return two_pass(*arguments)

    return kernel


def _hang_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(os.environ["PID_FILE"], "a") as file:
        file.write(f"{os.getpid()} {child.pid}\n")
    ctypes.PyDLL(None).sleep(600)  # holds the GIL


def _raise():
    raise RuntimeError("<b>[red]$1$[/red]")


segfaults = _in_eval(lambda: ctypes.string_at(0))
aborts = _in_eval(os.abort)
is_killed = _in_eval(lambda: os.kill(os.getpid(), signal.SIGKILL))
hangs = _in_eval(_hang_with_a_child)
raises = _in_eval(_raise)
exits = _in_eval(lambda: sys.exit(0))


def always_aborts(*arguments):
    os.abort()


def prints(*arguments):
    print("from Python")
    os.write(1, b"from C\n")
    return two_pass(*arguments)


def zeroes_its_input(x, *arguments):
    y = two_pass(x.clone(), *arguments)
    x.data.zero_()
    return y


def changes_torch_settings(*arguments):
    y = two_pass(*arguments)
    torch.set_num_threads(5)
    torch.set_default_dtype(torch.float64)
    return y


def needs_defaults(*arguments):
    assert torch.get_num_threads() != 5 and torch.get_default_dtype() == torch.float32
    return two_pass(*arguments)


def declines(*arguments):
    raise NotImplementedError("not for this tensor")


def waits_midway(x, *arguments):
    """Stops at its first far-off mean, for as long as the file that HOLD_FILE names is there."""
    while x.abs().min() > 100 and os.path.exists(hold := os.environ.get("HOLD_FILE", "")):
        with suppress(FileNotFoundError), open(hold, "r+") as file:
            file.write(f"{os.getpid():<12}")
        time.sleep(0.05)
    return two_pass(x, *arguments)
