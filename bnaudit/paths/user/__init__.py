"""Users' own kernels as paths."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bnaudit.cases.case import Case, Outputs
from bnaudit.cases.recipe import RANKS
from bnaudit.errors import InputError
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.paths.base import FATAL_IN_TORCH, KernelPath
from bnaudit.paths.cuda_device import device_versions
from bnaudit.paths.importing import UserCode, absolute_source, code_of, file_digest, import_source
from bnaudit.paths.user import interpreter
from bnaudit.paths.user.declaration import Declaration, taken_apart
from bnaudit.paths.user.script import loading_script
from bnaudit.results.plan import KERNEL_PREFIX

_UNLABELLED = "TRITON_INTERPRET is set, so any Triton kernel was interpreted; --interpret does that safely"


def path_of(
    function: Callable[..., Any], source: str = "", default_name: str = "", code: UserCode | None = None
) -> KernelPath:
    """The path that runs `function`. `source` says where to import it from, if the caller knows."""
    if not callable(function):
        raise InputError(
            f"a kernel must be callable, and {source or function!r} is {type(function).__name__}"
        )
    bare, declared = taken_apart(function)
    own_name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = declared.name or default_name or own_name.strip("<>")
    code = code or code_of(getattr(bare, "func", bare))
    declared = replace(declared, op=declared.op or _torchs_op(bare))
    path = _as_declared(bare, declared, name, source or source_of(function), code)
    return replace(path, isolated=bool(path.source) and _torchs_op(bare) in FATAL_IN_TORCH)


def _torchs_op(function: Any) -> str:
    """The op of one of torch's own functions or layers, or of a subclass; or else empty."""
    while isinstance(function, partial):
        function = function.func
    own = {
        getattr(each, "__name__", "")
        for each in getattr(function, "__mro__", [function])
        if str(getattr(each, "__module__", "")).startswith("torch.nn")
    }
    return next((op.name for op in OPS.values() if own & {op.name, *op.modules}), "")


def _as_declared(
    function: Callable[..., Any], declared: Declaration, name: str, source: str, code: UserCode
) -> KernelPath:
    from bnaudit.paths.user.calling import Calling

    is_interpreted = interpreter.is_interpreted(source)
    as_given, declared = declared, declared.in_op(declared.op or BATCH_NORM)
    declared = replace(declared, device="cpu") if is_interpreted else declared
    with code.running():
        calling = Calling(function, declared, source or name)
        if calling.is_over_axis_1():
            calling = Calling(function, declared := replace(declared, channel_axis=1), source or name)

    def run(case: Case) -> Outputs:
        with code.running():
            if is_interpreted:
                with interpreter.declining_gaps():
                    return replace(calling.run(case), seconds=None)
            outputs = calling.run(case)
        return replace(outputs, notes=(_UNLABELLED,)) if interpreter.is_chosen() else outputs

    def redeclared(changes: Mapping[str, Any]) -> KernelPath:
        if as_given.op and changes.get("op", as_given.op) != as_given.op:
            raise InputError(f"{name} computes {as_given.op}, and not {changes['op']}")
        return _as_declared(function, as_given.with_options(changes), name, source, code)

    def why_unavailable(dtype: str) -> str | None:
        if is_interpreted and dtype not in interpreter.DTYPES:
            return f"Triton's interpreter is not to be trusted in {dtype}"
        return _why_no_device(declared.device)

    return KernelPath(
        KERNEL_PREFIX + name + (".interpreted" if is_interpreted else ""),
        run,
        "your kernel" + (", in Triton's interpreter" if is_interpreted else ""),
        dtypes=declared.dtypes,
        params=declared.params,
        layouts=declared.layouts_of_cases,
        modes=calling.modes,
        ranks=declared.ranks or RANKS,
        requires=calling.requires,
        lacks=calling.lacks,
        promises=declared.promises,
        normalises_axis_1=declared.axis == 1 and not OPS[declared.op].has_channels,
        most_elements=interpreter.MOST_ELEMENTS if is_interpreted else None,
        device=declared.device,
        accelerated=declared.device != "cpu",
        op=declared.op,
        fused=declared.is_fused,
        backward=declared.differentiates,
        may_decline=declared.may_decline,
        conventions=calling.conventions,
        why_unavailable=why_unavailable,
        libraries=interpreter.versions if is_interpreted else partial(device_versions, declared.device),
        code=code,
        redeclared=redeclared,
        signature_mismatch=calling.signature_mismatch,
        source=source,
        source_digest=_source_digest(source),
        script=loading_script(source, name, declared, calling.expression),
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
        hint = f"; {interpreter.ADVICE}" if "triton" in sys.modules else ""
        return f"torch cannot use the device {device!r} here: {str(error).splitlines()[0]}{hint}"
    return None


def source_of(function: Callable[..., Any]) -> str:
    """Where another process would find this very function; empty for closures, lambdas and notebook cells."""
    bare = taken_apart(function)[0]
    module, name = sys.modules.get(getattr(bare, "__module__", "")), getattr(bare, "__name__", "")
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


def given_kernel(kernel: Any, interpret: bool = False) -> str | KernelPath:
    """What to give an executor for a callable, FILE.py:NAME or MODULE:NAME."""
    if not isinstance(kernel, str):
        return interpreter.interpreted(source_of(kernel)) if interpret else path_of(kernel)
    return interpreter.interpreted(absolute_source(kernel)) if interpret else absolute_source(kernel)


def load_kernel(source: str) -> KernelPath:
    source = absolute_source(source)
    if interpreter.is_interpreted(source):
        interpreter.start()
    plain = source.removesuffix(interpreter.SUFFIX)
    (function, code), name = import_source(plain), plain.rpartition(":")[2]
    if isinstance(function, KernelPath):  # a stand-in, which thus cannot take a built-in path's name
        return replace(function, name=KERNEL_PREFIX + name, source=source, isolated=False)
    return path_of(function, source, default_name=name, code=code)
