"""The time of a call on an accelerator, on one footing for every path."""

import time
from collections.abc import Callable

import torch

from bnaudit.paths.torch_tensors import is_out_of_memory

REPEATS = 5  # of which the quickest counts
_BUSY_CYCLES = 8_000_000  # about 4 ms, in which Python queues the whole call
_CACHE_BYTES = 256 << 20  # more than any GPU's L2


def device_seconds(call: Callable[[], object], device: str) -> float | None:
    """The call has run once already, so it has nothing left to compile or tune.

    None if the device fills up or the kernel declines, which must not cost the first call its verdict.
    """
    try:
        if torch.device(device).type != "cuda":
            return min(_between_waits(call, device) for _ in range(REPEATS))
        with torch.cuda.device(device):
            return min(_between_events(call, device) for _ in range(REPEATS))
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or is_out_of_memory(error):
            return None
        raise


def _between_events(call: Callable[[], object], device: str) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(_CACHE_BYTES, dtype=torch.uint8, device=device)  # drives a small layer out of the cache
    # An idle GPU would wait for each launch, and the events would then time Python.
    torch.cuda._sleep(_BUSY_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _between_waits(call: Callable[[], object], device: str) -> float:
    module = torch.get_device_module(device)
    arguments = () if torch.device(device).type == "mps" else (device,)  # there is only one of those
    module.synchronize(*arguments)
    start = time.perf_counter()
    call()
    module.synchronize(*arguments)
    return time.perf_counter() - start
