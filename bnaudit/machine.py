"""What this process may use of the machine, and the state of its floating-point unit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# psutil sees the host's memory, and knows nothing of a container's limit.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    """The cores that the affinity mask and a container's quota leave."""
    import joblib

    return int(joblib.cpu_count())


def available_bytes() -> int:
    limits = [int(psutil.virtual_memory().available)]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def flushes_subnormals() -> bool:
    """Whether this thread does, as after torch.set_flush_denormal(True). torch has no way to ask."""
    return sys.float_info.min / 2 == 0


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Keep subnormals in this thread, as inputs and the measure need, and then restore the user's choice."""
    torch = sys.modules.get("torch") if flushes_subnormals() else None
    if torch:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if torch:
            torch.set_flush_denormal(True)
