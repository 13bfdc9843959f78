"""PyTorch's CPU kernels."""

import warnings
from dataclasses import replace
from typing import Any

from bnaudit.cases.case import Case, Conventions, Outputs
from bnaudit.floats.formats import FORMATS
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.paths.base import KernelPath

TORCH_CPU, TORCH_CUDA = "torch.cpu", "torch.cuda"
BACKENDS = ("native", "cudnn", "miopen")  # as torch._batch_norm_impl_index numbers them

NATIVE_LACKS = {"empty_batch": ""}  # torch.nn.functional.batch_norm never passes one on to a kernel

SCRIPT = """\
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    # The kernel behind torch.nn.functional.batch_norm. It also returns the saved statistics.
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
"""
ORDINARY_SCRIPT = "from torch.nn.functional import batch_norm"
ADD_RELU_SCRIPT = """\
def batch_norm(x, running_mean, running_var, weight, bias, *options, z):
    # torch.nn.functional.batch_norm, entered one call lower, where it also returns the saved statistics.
    y, *saved = torch._batch_norm_impl_index(x, weight, bias, running_mean, running_var, *options, True)[:3]
    return torch.relu(y + z), *saved
"""
ORDINARY_ADD_RELU_SCRIPT = """\
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)
"""
_ONEDNN_SCRIPT = """\
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    y, mean, var = torch.native_batch_norm(
        x.to_mkldnn(), weight, bias, running_mean, running_var, training, momentum, eps)
    return (y.to_dense(), mean.to_dense(), var.to_dense()) if training else y.to_dense()
"""


def in_other_op(op: str) -> dict[str, Any]:
    line = f"from torch.nn.functional import {op}"
    return {"script": line, "ordinary_script": line}


def _run_other_op(case: Case, device: str) -> Outputs:
    from bnaudit.paths.torch_bridge import run_callable

    def call(x: Any, *arguments: Any, z: Any = None) -> Any:
        return OPS[case.op].function(x if z is None else x + z, *arguments)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mismatch dtype")  # rms_norm's, on an fp32 weight
        return run_callable(call, case, device=device, implementation=f"aten::{case.op}")


def run_dispatched(case: Case, device: str = "cpu") -> Outputs:
    """torch.nn.functional.batch_norm, entered one call lower, where it tells what ran and was saved."""
    import torch

    from bnaudit.paths.torch_bridge import run_callable

    if case.op != BATCH_NORM:
        return _run_other_op(case, device)
    if case.training and case.n == 1:
        raise NotImplementedError("torch.nn.functional.batch_norm refuses one value per channel")
    ran = []

    def batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, *options: Any, z: Any = None) -> Any:
        arguments: tuple[Any, ...] = (x, weight, bias, mean, var, *options, True)
        y, save_mean, save_invstd, _, backend = torch._batch_norm_impl_index(*arguments)
        ran.append(f"aten::{BACKENDS[backend]}_batch_norm")
        return (y if z is None else torch.relu(y + z)), save_mean, save_invstd

    outputs = run_callable(batch_norm, case, device=device)
    instructions = f" ({torch.backends.cpu.get_cpu_capability()})" if device == "cpu" else ""
    return replace(outputs, implementation=f"{ran[0]}{instructions}{', add, relu' if case.relu else ''}")


def _run_onednn(case: Case) -> Outputs:
    import torch

    from bnaudit.paths.torch_bridge import run_callable

    if case.x.ndim != 4 or case.weight is None or case.bias is None or (case.training and case.n == 1):
        raise NotImplementedError("torch's oneDNN route needs rank 4, a weight and a bias, and n above 1")

    def batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, *options: Any) -> Any:
        y, save_mean, save_var = torch.native_batch_norm(x.to_mkldnn(), weight, bias, mean, var, *options)
        if not y.is_mkldnn:
            raise NotImplementedError("torch did not dispatch to oneDNN")
        return (y.to_dense(), save_mean.to_dense(), save_var.to_dense()) if case.training else y.to_dense()

    # This route has no backward pass in eval mode.
    asked = case if case.training else replace(case, dy=None)
    return run_callable(batch_norm, asked, implementation="aten::mkldnn_batch_norm")


def _why_no_onednn(dtype: str) -> str | None:
    import torch

    if not torch.backends.mkldnn.is_available():
        return "this build of torch has no oneDNN; install an x86-64 build from PyPI"
    try:
        x = torch.ones(2, 1, 1, 1, dtype=getattr(torch, FORMATS[dtype].long_name)).to_mkldnn()
        torch.native_batch_norm(x, torch.ones(1), torch.ones(1), None, None, True, 0.1, 1e-5)
    except RuntimeError:
        return f"oneDNN has no {dtype} batch norm for this CPU's instruction set"
    return None


PATHS = (
    KernelPath(
        "torch.cpu.contiguous",
        run_dispatched,
        "PyTorch's CPU kernel on contiguous tensors",
        layouts=("contiguous",),
        title="PyTorch contiguous",
        script=SCRIPT,
        ordinary_script=ORDINARY_SCRIPT,
        in_other_op=in_other_op,
        backend=TORCH_CPU,
    ),
    KernelPath(
        "torch.cpu.channels_last",
        run_dispatched,
        "PyTorch's CPU kernel on channels-last tensors",
        layouts=("channels_last",),
        title="PyTorch channels-last",
        script=SCRIPT,
        ordinary_script=ORDINARY_SCRIPT,
        in_other_op=in_other_op,
        backend=TORCH_CPU,
    ),
    KernelPath(
        "torch.cpu.strided",
        run_dispatched,
        "PyTorch's CPU kernel on sliced, transposed or mixed-layout tensors",
        layouts=("strided",),
        title="PyTorch with mixed or odd strides",
        script=SCRIPT,
        ordinary_script=ORDINARY_SCRIPT,
        in_other_op=in_other_op,
        backend=TORCH_CPU,
    ),
    KernelPath(
        "torch.cpu.onednn",
        _run_onednn,
        "oneDNN, through torch's to_mkldnn()",
        dtypes=("fp32", "fp16", "bf16"),
        params=("fp32",),
        lacks=NATIVE_LACKS,
        layouts=("contiguous",),
        title="PyTorch oneDNN",
        conventions=Conventions(saves_variance=True),
        why_unavailable=_why_no_onednn,
        script=_ONEDNN_SCRIPT,
    ),
    KernelPath(
        "torch.cpu.add_relu",
        run_dispatched,
        "relu(batch_norm(x) + z) as three CPU operators",
        layouts=("contiguous",),
        fused=True,
        title="PyTorch + add + ReLU",
        script=ADD_RELU_SCRIPT,
        ordinary_script=ORDINARY_ADD_RELU_SCRIPT,
        backend=TORCH_CPU,
    ),
)
