"""What every GPU path needs: whether there is a GPU, and which one."""

import ctypes
from functools import cache

# Part of each GPU path's summary, until a run on a GPU stands in reports/.
UNTRIED = "not yet run on a GPU"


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


def is_device_fault(error: BaseException) -> bool:
    """Whether a kernel faulted on the GPU, by the words of torch, Triton or cuDNN."""
    return any(words in str(error) for words in ("CUDA error", "HIP error", "[CUDA]", "EXECUTION_FAILED"))


def device_versions(device: str = "cuda") -> dict[str, str]:
    """What a result on this device depends on, beyond the host."""
    import torch

    kind = torch.device(device).type
    if kind != "cuda":
        name = getattr(getattr(torch, kind, None), "get_device_name", lambda device: kind)
        return {} if kind == "cpu" else {"gpu": name(device)}
    if torch.version.hip:  # which answers to torch.cuda, and gives MIOpen's version for cuDNN's
        return {
            "gpu": torch.cuda.get_device_name(device),
            "hip": torch.version.hip,
            "miopen": _miopen_version(),
        }
    return {
        "gpu": torch.cuda.get_device_name(device),
        "compute_capability": "{}.{}".format(*torch.cuda.get_device_capability(device)),
        "driver": _driver_version(),
        "cuda": str(torch.version.cuda),
        "cudnn": _cudnn_version(),
    }


def _miopen_version() -> str:
    import torch

    number = torch.backends.cudnn.version()
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}" if number else "none"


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
