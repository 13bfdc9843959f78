"""Batch norm as torch.compile rewrites it: Inductor's C++ on the CPU, and its Triton on a GPU."""

import inspect
import os
import shutil
import sys
import sysconfig
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bnaudit.cases.case import Case, Outputs
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.paths.base import KernelPath
from bnaudit.paths.cuda_device import UNTRIED, device_versions, why_no_gpu_for


@cache
def compiled_for(op: str, threads: int) -> Any:
    import torch

    function = getattr(torch.nn.functional, op)

    def traced(*arguments: Any) -> Any:
        # Dynamo has several ways to fall back to eager in silence. Only compiled code returns True here.
        return function(*arguments), torch.compiler.is_compiling()

    # Naming the thread count keeps Inductor's disk cache from serving code that was built for another.
    options: dict[str, Any] = {"cpp.threads": threads, "compile_threads": 1}
    return torch.compile(traced, fullgraph=True, dynamic=False, options=options)


def call_compiled(op: str, *arguments: Any) -> Any:
    import torch

    compiled = compiled_for(op, torch.get_num_threads())
    # Each shape, layout, eps and momentum is compiled anew, and by default dynamo gives up after 8.
    with torch._dynamo.config.patch(cache_size_limit=2**30, accumulated_cache_size_limit=2**30):
        y, was_compiled = compiled(*arguments)
    if not was_compiled:
        raise NotImplementedError("torch.compile ran eager code; is TORCHDYNAMO_DISABLE set?")
    return y


def _run(case: Case, device: str = "cpu") -> Outputs:
    import torch

    from bnaudit.paths.torch_bridge import run_callable

    language = f"C++ ({torch.backends.cpu.get_cpu_capability()})" if device == "cpu" else "Triton"
    return run_callable(
        partial(call_compiled, case.op), case, device=device, implementation=f"Inductor {language}"
    )


def _why_no_compiler(dtype: str = "") -> str | None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        return (
            f"Inductor needs a C++ compiler, and there is no {compiler}; install it, or name another in CXX"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Inductor needs Python's C headers; install them (python3-dev on Debian)"
    return None


def _why_no_triton(dtype: str) -> str | None:
    missing = (
        None if find_spec("triton") else "Inductor needs Triton, which comes with torch's Linux CUDA builds"
    )
    return why_no_gpu_for(dtype) or missing or _why_no_compiler()


def _in_op(op: str) -> dict[str, Any]:
    """The script has the source of these two functions, so they may use nothing of bnaudit's."""
    functions = inspect.getsource(compiled_for), inspect.getsource(call_compiled)
    parts = "from functools import cache, partial\nfrom typing import Any\n", *functions
    return {"script": "\n\n".join([*parts, f"{op} = partial(call_compiled, {op!r})\n"])}


PATHS = (
    KernelPath(
        "torch.compile.cpu",
        _run,
        "the C++ that torch.compile generates",
        title="torch.compile",
        why_unavailable=_why_no_compiler,
        compiles=True,
        on_request=True,
        in_other_op=_in_op,
        **_in_op(BATCH_NORM),
    ),
    KernelPath(
        "torch.compile.cuda",
        partial(_run, device="cuda"),
        f"the Triton that torch.compile generates ({UNTRIED})",
        device="cuda",
        accelerated=True,
        why_unavailable=_why_no_triton,
        libraries=device_versions,
        compiles=True,
        on_request=True,
        isolated=True,
        in_other_op=_in_op,
        **_in_op(BATCH_NORM),
    ),
)
