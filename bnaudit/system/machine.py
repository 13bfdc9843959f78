"""What this process may use of the machine, and the state of its floating-point unit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# psutil sees the host's memory, and knows nothing of a container's. For each version of cgroups: its folder,
# the files with the limit and the use, and the entry of memory.stat for the cache that can be given back.
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cores() -> int:
    """The cores that the affinity mask and a container's quota leave."""
    import joblib

    return int(joblib.cpu_count())


def available_bytes() -> int:
    free = [int(psutil.virtual_memory().available)]
    for name, limit, use, cache in _CGROUPS:
        folder = _CGROUP_ROOT / name
        with suppress(OSError, ValueError):
            left = int((folder / limit).read_text()) - int((folder / use).read_text())
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free.append(max(0, left + int(figures.get(cache, 0))))
    return min(free)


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
