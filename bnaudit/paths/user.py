"""Users' own kernels as paths."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

from bnaudit.case import Case, Conventions, Outputs
from bnaudit.errors import InputError, choose, unknown
from bnaudit.formats import FORMATS, parse_dtypes
from bnaudit.paths.base import KernelPath
from bnaudit.paths.cuda_device import device_versions
from bnaudit.paths.importing import UserCode, absolute_source, code_of, file_digest, import_source
from bnaudit.recipe import LAYOUTS
from bnaudit.results.run import KERNEL_PREFIX

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Declaration:
    name: str | None = None
    device: str = "cpu"
    forward_only: bool = False
    fused_add_relu: bool = False
    layouts: tuple[str, ...] = LAYOUTS
    dtypes: tuple[str, ...] = tuple(FORMATS)
    biased_running_var: bool = False
    momentum: str = "new"


class _Declared:
    """A kernel with its declaration. The function itself is left alone, so it can be declared twice."""

    def __init__(self, function: Callable[..., Any], declaration: _Declaration) -> None:
        self.__wrapped__ = function
        self.declaration = declaration
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


@overload
def kernel(function: Function, /, **declared: Any) -> Function: ...
@overload
def kernel(**declared: Any) -> Callable[[Function], Function]: ...
def kernel(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    device: str = "cpu",
    forward_only: bool = False,
    fused_add_relu: bool = False,
    layouts: str | Sequence[str] | None = None,
    dtypes: object = None,
    biased_running_var: bool = False,
    momentum: str = "new",
) -> Any:
    """Declare how a kernel differs from torch.nn.functional.batch_norm on the CPU.

    name: report it as `kernel.NAME`, and not under the function's name.
    device: where its tensors must be, such as "cuda" (which is ROCm's name too), "mps" or "xpu".
    forward_only: it has no gradients.
    fused_add_relu: it takes the keyword `z` and returns relu(BN(x) + z).
    layouts: those of "contiguous", "channels_last" and "strided" that it takes.
    dtypes: the dtypes that it takes.
    biased_running_var: its running variance divides by n, not by n - 1.
    momentum: "new" if its momentum weights the new statistic, as in PyTorch; "old" as in ONNX and Keras.
    """
    if momentum not in ("new", "old"):
        raise unknown("momentum convention", momentum, ("new", "old"))
    if function is not None and not callable(function):
        raise InputError(f"bnaudit.kernel decorates a function, not {function!r}; its options are keywords")
    declaration = _Declaration(
        name=name,
        device=str(device),
        forward_only=forward_only,
        fused_add_relu=fused_add_relu,
        layouts=choose("layout", layouts, LAYOUTS),
        dtypes=parse_dtypes(dtypes) or tuple(FORMATS),
        biased_running_var=biased_running_var,
        momentum=momentum,
    )

    def declare(target: Callable[..., Any]) -> _Declared:
        return _Declared(target, declaration)

    return declare if function is None else declare(function)


def path_of(
    function: Callable[..., Any], source: str = "", default_name: str = "", code: UserCode | None = None
) -> KernelPath:
    """The path that runs `function`. `source` says where to import it from, if the caller knows."""
    if not callable(function):
        raise InputError(
            f"a kernel must be callable, and {source or function!r} is {type(function).__name__}"
        )
    declared = function.declaration if isinstance(function, _Declared) else _Declaration()
    own_name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = declared.name or default_name or own_name.strip("<>")
    source = source or _source_of(function)
    weights_old = declared.momentum == "old"
    inner = function.__wrapped__ if isinstance(function, _Declared) else function
    own_code = code or code_of(getattr(inner, "func", inner))

    def run(case: Case) -> Outputs:
        from bnaudit.paths.torch_bridge import run_callable

        momentum = 1 - case.momentum if weights_old else case.momentum
        with own_code.running():
            return run_callable(
                function, case, device=declared.device, momentum=momentum, implementation=source or name
            )

    return KernelPath(
        KERNEL_PREFIX + name,
        run,
        "your kernel",
        dtypes=declared.dtypes,
        layouts=declared.layouts,
        device=declared.device,
        accelerated=declared.device != "cpu",
        fused=declared.fused_add_relu,
        backward=not declared.forward_only,
        conventions=Conventions(declared.biased_running_var, weights_old),
        why_unavailable=lambda dtype: _why_no_device(declared.device),
        libraries=partial(device_versions, declared.device),
        code=own_code,
        source=source,
        source_digest=_source_digest(source),
        script=_import_script(source, name, weights_old),
    )


def _source_digest(source: str) -> str:
    location = source.rpartition(":")[0]
    file = location if location.endswith(".py") else getattr(sys.modules.get(location), "__file__", None)
    return file_digest(file) if file else ""


def _why_no_device(device: str) -> str | None:
    import torch

    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot use the device {device!r} here: {str(error).splitlines()[0]}"
    return None


def _source_of(function: Callable[..., Any]) -> str:
    """Where another process would find this very function; empty for closures, lambdas and notebook cells."""
    inner = function.__wrapped__ if isinstance(function, _Declared) else function
    module, name = sys.modules.get(getattr(inner, "__module__", "")), getattr(inner, "__name__", "")
    file = getattr(module, "__file__", None)
    if (
        module is None
        or not file
        or module.__name__ == "__main__"
        or getattr(module, name, None) is not function
    ):
        return ""
    in_package = (Path(file).parent / "__init__.py").exists()
    return f"{module.__name__ if in_package else file}:{name}"


def _import_script(source: str, name: str, weights_old: bool) -> str:
    # Users' text enters the script only through repr().
    location, _, attribute = source.rpartition(":")
    first, *rest = attribute.split(".")
    if not source:
        lines = [
            "def kernel(*arguments, **keywords):  # defined in a notebook or a closure, so paste it here",
            f"    print({f'Paste the kernel {name} into this script.'!r})",
            "    sys.exit(2)",
        ]
    elif location.endswith(".py"):
        lines = [
            "import runpy",
            f"sys.path.insert(0, {str(Path(location).resolve().parent)!r})",
            f"kernel = runpy.run_path({location!r})[{first!r}]",
        ]
    else:
        lines = [
            "import importlib",
            f"sys.path.insert(0, {os.getcwd()!r})",
            f"kernel = getattr(importlib.import_module({location!r}), {first!r})",
        ]
    lines += [f"kernel = getattr(kernel, {part!r})" for part in rest]
    flipped = "lambda *a, **k: kernel(*a[:6], 1 - a[6], a[7], **k)  # its momentum weights the old value"
    return "\n".join([*lines, f"batch_norm = {flipped if weights_old else 'kernel'}", ""])


def load_kernel(source: str) -> KernelPath:
    source = absolute_source(source)
    function, code = import_source(source)
    name = source.rpartition(":")[2]
    if isinstance(function, KernelPath):  # a stand-in, which thus cannot take a built-in path's name
        return replace(function, name=KERNEL_PREFIX + name, source=source, isolated=False)
    return path_of(function, source, default_name=name, code=code)
