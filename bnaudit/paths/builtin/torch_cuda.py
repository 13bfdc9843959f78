"""PyTorch's CUDA kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bnaudit.cases.case import Case, Outputs
from bnaudit.paths.base import KernelPath
from bnaudit.paths.builtin.torch_cpu import (
    ADD_RELU_SCRIPT,
    NATIVE_LACKS,
    ORDINARY_ADD_RELU_SCRIPT,
    ORDINARY_SCRIPT,
    TORCH_CUDA,
    in_other_op,
    run_dispatched,
)
from bnaudit.paths.cuda_device import UNTRIED, device_versions, why_no_gpu

_NATIVE_SCRIPT = """\
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    # PyTorch's own kernel, which torch.nn.functional.batch_norm runs when it does not pick cuDNN.
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
"""
_DEFAULT_SCRIPT = """\
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    # torch.nn.functional.batch_norm, entered one call lower, where it also returns the saved statistics.
    return torch._batch_norm_impl_index(
        x, weight, bias, running_mean, running_var, training, momentum, eps, True)[:3]
"""


def run_native(case: Case, device: str) -> Outputs:
    import torch

    from bnaudit.paths.torch_bridge import run_callable

    if case.training and case.n == 1:
        raise NotImplementedError("torch.nn.functional.batch_norm refuses one value per channel")

    def batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, *options: Any) -> Any:
        return torch.native_batch_norm(x, weight, bias, mean, var, *options)

    return run_callable(batch_norm, case, device=device, implementation="aten::native_batch_norm")


def _in_other_op(op: str) -> dict[str, Any]:
    """Its layer and group norm take parameters only in the data's own dtype."""
    mixes = op not in ("layer_norm", "group_norm")
    return in_other_op(op) | ({} if mixes else {"params": ("cast",)})


def _path(name: str, run: Callable[..., Outputs], summary: str, **declared: Any) -> KernelPath:
    return KernelPath(
        name,
        partial(run, device="cuda"),
        f"{summary} ({UNTRIED})",
        device="cuda",
        accelerated=True,
        why_unavailable=why_no_gpu,
        libraries=device_versions,
        isolated=True,  # one bad access corrupts the process's CUDA context for good
        **declared,
    )


PATHS = (
    _path(
        "torch.cuda.native",
        run_native,
        "PyTorch's own CUDA kernels",
        script=_NATIVE_SCRIPT,
        lacks=NATIVE_LACKS,
    ),
    _path(
        "torch.cuda.default",
        run_dispatched,
        "what PyTorch picks: cuDNN or its own",
        script=_DEFAULT_SCRIPT,
        ordinary_script=ORDINARY_SCRIPT,
        in_other_op=_in_other_op,
        backend=TORCH_CUDA,
    ),
    _path(
        "torch.cuda.add_relu",
        run_dispatched,
        "relu(batch_norm(x) + z) as three CUDA operators",
        layouts=("contiguous", "channels_last"),
        fused=True,
        script=ADD_RELU_SCRIPT,
        ordinary_script=ORDINARY_ADD_RELU_SCRIPT,
        backend=TORCH_CUDA,
    ),
)
