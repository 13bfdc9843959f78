"""bnaudit's own fused CUDA op: the accurate choice that a report can point to."""

from importlib.util import find_spec
from pathlib import Path

from bnaudit.cases.case import Case, Outputs
from bnaudit.paths.base import KernelPath
from bnaudit.paths.cuda_device import UNTRIED, device_versions, why_no_gpu_for
from bnaudit.paths.standalone import inlined


def _run(case: Case, device: str = "cuda") -> Outputs:
    from bnaudit.paths.builtin.triton_fused.function import with_statistics
    from bnaudit.paths.torch_bridge import run_callable

    if case.training and case.n == 1:
        raise NotImplementedError("like torch.nn.functional.batch_norm, it refuses one value per channel")
    return run_callable(with_statistics, case, device=device, implementation="bnaudit's Triton kernels")


def _why_no_triton(dtype: str) -> str | None:
    if reason := why_no_gpu_for(dtype):
        return reason
    if find_spec("triton") is None:
        return "Triton is not installed; install a Linux CUDA build of torch from PyPI, which brings it"
    from bnaudit.paths.builtin.triton_fused.kernels import INTERPRETED

    if INTERPRETED:
        return "TRITON_INTERPRET is set, so the kernel would only be simulated; unset it"
    return None


def _versions() -> dict[str, str]:
    import triton

    return {**device_versions(), "triton": triton.__version__}


PATHS = (
    KernelPath(
        "triton.fused_add_relu",
        _run,
        f"bnaudit's own fused relu(batch_norm(x) + z) ({UNTRIED})",
        dtypes=("fp32", "fp16", "bf16"),
        device="cuda",
        accelerated=True,
        fused=True,
        why_unavailable=_why_no_triton,
        libraries=_versions,
        isolated=True,  # one bad access corrupts the process's CUDA context for good
        script=inlined(Path(__file__).parent, "kernels", "tiling", "function")
        + "\nbatch_norm = with_statistics\n",
    ),
)
