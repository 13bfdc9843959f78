"""How much of a sweep this machine can run at once."""

import math
from collections.abc import Sequence

from bnaudit.errors import InputError
from bnaudit.floats.formats import FORMATS
from bnaudit.results import Plan
from bnaudit.system.machine import available_bytes, usable_cores

MOST_DEFAULT_JOBS = 8
_WORKER_BYTES = 500 << 20
# Tensors of the case's size alive at once: x, dy and z as drawn, laid out, and copied for the kernel;
# its outputs; and its temporaries. Sliced tensors take twice the room.
_TENSORS, _TENSORS_IF_STRIDED = 14, 20


def _needed(shape: tuple[int, ...], dtypes: Sequence[str], layouts: Sequence[str]) -> int:
    tensors = _TENSORS_IF_STRIDED if "strided" in layouts else _TENSORS
    return _WORKER_BYTES + math.prod(shape) * tensors * max(FORMATS[dtype].itemsize for dtype in dtypes)


def why_no_room(shape: tuple[int, ...], dtypes: Sequence[str], layouts: Sequence[str]) -> str:
    """Why a case cannot fit in memory; empty if it can."""
    needed, available = _needed(shape, dtypes, layouts), available_bytes()
    if needed <= max(available, 2 * _WORKER_BYTES):  # a small case is always worth the try
        return ""
    return (
        f"shape {shape} needs about {needed >> 30:,} GiB of memory, and {available / 2**30:.1f} GiB is free"
    )


def check_fits(shape: tuple[int, ...], dtypes: Sequence[str], layouts: Sequence[str]) -> int:
    """Refuse a case that cannot fit in memory. Returns how many workers could hold one each."""
    if why := why_no_room(shape, dtypes, layouts):
        raise InputError(f"{why}; keep N, H and W and cut the channels, which are independent")
    return how_many_fit(shape, dtypes, layouts)


def how_many_fit(shape: tuple[int, ...], dtypes: Sequence[str], layouts: Sequence[str]) -> int:
    return max(1, available_bytes() // _needed(shape, dtypes, layouts))


def workers_for(plan: Plan, asked: int | None) -> int:
    """The number of workers: as asked, or one for each core, as far as memory allows."""
    room = check_fits(max(plan.shapes, key=math.prod, default=(1,)), plan.dtypes, plan.layouts)
    return max(1, min(room, asked or min(usable_cores() // plan.threads, MOST_DEFAULT_JOBS)))
