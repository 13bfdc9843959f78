"""cuDNN's batch norms, called directly: PyTorch can neither force the mode nor reach the fused op."""

from functools import partial
from pathlib import Path
from typing import Any

from bnaudit.cases.case import Case, Outputs
from bnaudit.paths.base import NO_SEQUENCES, Alternative, KernelPath
from bnaudit.paths.builtin.cudnn import library
from bnaudit.paths.builtin.torch_cpu import NATIVE_LACKS
from bnaudit.paths.cuda_device import UNTRIED, device_versions, why_no_gpu_for
from bnaudit.paths.profiler import why_bad_budget
from bnaudit.paths.standalone import inlined

_BINDING = inlined(Path(__file__).parent, "library", "call")
_SCRIPT_ENDING = """

class CudnnBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, call, x, weight, bias, z):
        context.call = call
        call.forward()
        return call.y.detach()

    @staticmethod
    def backward(context, dy):
        call = context.call
        call.backward(dy)
        gradients = None, call.dx, call.dweight, call.dbias, call.dz
        return tuple(g if needed else None for g, needed in zip(gradients, context.needs_input_grad))


def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps, z=None):
    call = BatchNormCall(
        torchs_cudnn(), {mode}, x, running_mean, running_var, weight, bias, training, momentum, eps, z)
    if training:
        return CudnnBatchNorm.apply(call, x, weight, bias, z), call.save_mean, call.save_invstd
    call.forward()
    return call.y + 0 * x if x.requires_grad else call.y  # cuDNN has no backward pass for eval mode
"""


def _why_no_cudnn(dtype: str) -> str | None:
    if reason := why_no_gpu_for(dtype) or why_bad_budget():
        return reason
    try:
        library.torchs_cudnn()
    except OSError:
        return f"this torch did not load {library.SONAME}; install a Linux CUDA build of torch from PyPI"
    except AttributeError as error:
        return f"this cuDNN has dropped its legacy batch-norm API ({error}); install an older one"
    return None


def _run(adapter_function: str, case: Case) -> Outputs:
    from bnaudit.paths.builtin.cudnn import adapter

    outputs: Outputs = getattr(adapter, adapter_function)(library.torchs_cudnn(), case, "cuda")
    return outputs


def _path(name: str, adapter_function: str, mode: str, summary: str, **declared: Any) -> KernelPath:
    return KernelPath(
        name,
        partial(_run, adapter_function),
        f"{summary} ({UNTRIED})",
        dtypes=("fp32", "fp16", "bf16"),
        params=("fp32",),
        device="cuda",
        accelerated=True,
        lacks=NO_SEQUENCES | NATIVE_LACKS,
        why_unavailable=_why_no_cudnn,
        libraries=device_versions,
        isolated=True,  # cuDNN can abort, segfault or corrupt the CUDA context
        script=_BINDING + _SCRIPT_ENDING.format(mode=mode),
        **{"layouts": ("contiguous", "channels_last"), **declared},
    )


PATHS = (
    _path(
        "cudnn.spatial", "run_spatial", "BATCHNORM_SPATIAL", "cuDNN in spatial mode", title="cuDNN spatial"
    ),
    _path(
        "cudnn.persistent",
        "run_persistent",
        "BATCHNORM_SPATIAL_PERSISTENT",
        "cuDNN in persistent mode",
        title="cuDNN persistent",
        alternative=Alternative("cudnn.spatial", "Use the mode CUDNN_BATCHNORM_SPATIAL"),
    ),
    _path(
        "cudnn.fused_add_relu",
        "run_fused",
        "BATCHNORM_SPATIAL_PERSISTENT",
        "cuDNN's fused relu(batch_norm(x) + z)",
        layouts=("channels_last",),
        fused=True,
    ),
)
