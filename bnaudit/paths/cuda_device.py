"""What every GPU path needs: whether there is a GPU, which one, and what ran on it."""

import ctypes
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TypeVar

from bnaudit.case import Case, Outputs

# Part of each GPU path's summary, until a run on a GPU stands in reports/.
UNTRIED = "not yet run on a GPU"
# Seconds. The profiler drops a kernel that the GPU's clock puts outside the span that the host's gives.
_PROFILE_MARGIN = 0.001
_MARKER = "spin_kernel"  # what torch.cuda._sleep launches
_SPARE_MARKERS, _MOST_MARKERS = 16, 2048

T = TypeVar("T")

_kernels_seen: dict[Hashable, tuple[str, ...]] = {}
_leading_markers = _SPARE_MARKERS


def why_no_gpu(dtype: str = "fp32") -> str | None:
    """The reason and the remedy, or None if torch can use an NVIDIA GPU. It creates no CUDA context."""
    import torch

    if torch.version.hip:
        reason = "this torch is a ROCm build; use an NVIDIA GPU and a CUDA build of torch"
    elif torch.version.cuda is None:
        reason = "this torch has no CUDA; install a CUDA build of torch on a machine with an NVIDIA GPU"
    elif not torch.cuda.is_available():
        reason = "torch sees no NVIDIA GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    else:
        return None
    return f"{reason} (this path has {UNTRIED})"


def why_no_gpu_for(dtype: str) -> str | None:
    """As `why_no_gpu`, for kernels that need the GPU's own bfloat16 instructions."""
    import torch

    if reason := why_no_gpu():
        return reason
    if dtype == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} has no bf16; use a GPU of compute capability 8.0 or higher"
    return None


def gpu_versions() -> dict[str, str]:
    import torch

    return {
        "gpu": torch.cuda.get_device_name(),
        "compute_capability": "{}.{}".format(*torch.cuda.get_device_capability()),
        "driver": _driver_version(),
        "cuda": str(torch.version.cuda),
        "cudnn": _cudnn_version(),
    }


def _cudnn_version() -> str:
    import torch

    try:
        number = torch.backends.cudnn.version()
    except RuntimeError:  # torch was built for another cuDNN, which is no matter to its native kernels
        return "incompatible"
    if not number:
        return "none"
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


@cache
def _driver_version() -> str:
    # torch does not tell, but the driver's own management library does.
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    text = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode() or "unknown"


@contextmanager
def declining_when_full() -> Iterator[None]:
    """Decline a case that is too large for the card. CUDA and Triton say so with a plain RuntimeError."""
    import torch

    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error):
            raise NotImplementedError("the case does not fit in the GPU's memory") from error
        raise


def profile_kernels(call: Callable[[], T]) -> tuple[T, tuple[str, ...]]:
    """Call once, and give the full names of the GPU kernels that ran, in order of first launch.

    The profiler loses the first kernels of a session, and more of them as the process ages
    (https://github.com/pytorch/pytorch/issues/192021). So markers go before and after the call, and unless
    one is left at each end, no names are given.
    """
    global _leading_markers
    import torch

    torch.cuda.synchronize()
    # torch.profiler wraps this one, and takes seconds to import Inductor first.
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as profiler:
        time.sleep(_PROFILE_MARGIN)
        for _ in range(_leading_markers):
            torch.cuda._sleep(1)
        result = call()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        time.sleep(_PROFILE_MARGIN)
    names = [
        event.name
        for event in sorted(profiler.function_events, key=lambda event: event.time_range.start)
        if event.device_type.name == "CUDA"
        and not (event.is_user_annotation or event.name.startswith(("Memcpy", "Memset")))
    ]
    lost = _leading_markers + 1 - sum(_MARKER in name for name in names)
    _leading_markers = min(2 * lost + _SPARE_MARKERS, _MOST_MARKERS)
    is_whole = names and _MARKER in names[0] and _MARKER in names[-1]
    return result, tuple(dict.fromkeys(name for name in names if is_whole and _MARKER not in name))


def needs_profile(choice: Hashable) -> bool:
    """Whether `with_kernels` would profile, and so slow, its call. An empty profile is taken again."""
    return not _kernels_seen.get(choice)


def with_kernels(choice: Hashable, call: Callable[[], T]) -> tuple[T, tuple[str, ...]]:
    """As `profile_kernels`, but only the first call with this `choice` pays for the profiler.

    `choice` holds all that the choice of kernels can depend on.
    """
    if not needs_profile(choice):
        return call(), _kernels_seen[choice]
    result, _kernels_seen[choice] = profile_kernels(call)
    return result, _kernels_seen[choice]


def signature(case: Case) -> Hashable:
    """All of a case but its values, by which no library chooses its kernels."""
    tensors = tuple((name, t.dtype.str, t.shape, t.strides) for name, t in case.tensors().items())
    return tensors, case.training, case.relu


def describe_kernels(names: Iterable[str]) -> str:
    """C++ kernel names without their namespaces, template arguments and parameters."""
    plain = (name.replace("(anonymous namespace)::", "").split("<")[0].split("(")[0] for name in names)
    short = dict.fromkeys(name.rpartition("::")[2].rpartition(" ")[2] for name in plain)
    return ", ".join(short) or "the profiler saw no kernel"


def run_on_gpu(path: str, case: Case, run: Callable[[Case], Outputs]) -> Outputs:
    """`run(case)`, with the kernels that the profiler saw added to its `implementation`."""
    choice = path, signature(case)
    profiled = needs_profile(choice)
    with declining_when_full():
        outputs, kernels = with_kernels(choice, lambda: run(case))
    implementation = ": ".join(filter(None, (outputs.implementation, describe_kernels(kernels))))
    return replace(outputs, implementation=implementation, seconds=None if profiled else outputs.seconds)
