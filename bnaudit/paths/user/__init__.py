"""Users' own kernels as paths."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnaudit.cases.case import Case, Outputs
from bnaudit.cases.recipe import RANKS
from bnaudit.errors import InputError
from bnaudit.norms.ops import BATCH_NORM, NORMS, OPS
from bnaudit.paths.base import FATAL_IN_TORCH, KernelPath
from bnaudit.paths.cuda_device import device_versions
from bnaudit.paths.importing import UserCode, absolute_source, code_of, file_digest, import_source
from bnaudit.paths.user import interpreter
from bnaudit.paths.user.declaration import Declaration, check_reference, taken_apart
from bnaudit.paths.user.script import loading_lines, loading_script
from bnaudit.results.plan import KERNEL_PREFIX
from bnaudit.results.replaying import taken_from, with_parts

if TYPE_CHECKING:
    from bnaudit.paths.user.calling import Calling
    from bnaudit.paths.user.reference import WithReference

_UNLABELLED = "TRITON_INTERPRET is set, so any Triton kernel was interpreted; --interpret does that safely"


def path_of(
    function: Callable[..., Any],
    source: str = "",
    default_name: str = "",
    code: UserCode | None = None,
    **given: Any,
) -> KernelPath:
    """The path that runs `function`. `source` says where to import it from, if the caller knows.

    `given` may have its reference and its example, each as an object or as a source.
    """
    if not callable(function):
        raise InputError(
            f"a kernel must be callable, and {source or function!r} is {type(function).__name__}"
        )
    bare, declared = taken_apart(function)
    own_name = getattr(getattr(function, "func", function), "__name__", type(bare).__name__)
    name = declared.name or default_name or own_name.strip("<>")
    code, source = code or code_of(getattr(bare, "func", bare)), source or source_of(function)
    if given or declared.reference is not None or declared.example is not None:
        return _with_reference(bare, declared, name, source, code, given)
    declared = replace(declared, op=declared.op or _torchs_op(bare))
    path = _as_declared(bare, declared, name, source, code)
    return replace(path, isolated=bool(path.source) and _torchs_op(bare) in FATAL_IN_TORCH)


def _with_reference(
    function: Callable[..., Any],
    declared: Declaration,
    name: str,
    source: str,
    code: UserCode,
    given: Mapping[str, Any],
) -> KernelPath:
    from bnaudit.paths.user.reference import WithReference

    for role, value in given.items():
        value, own = import_source(value) if isinstance(value, str) else (value, code_of(value))
        code.digests |= own.digests
        declared = replace(declared, **{role: value})
    check_reference(declared)
    declared = replace(declared, device="cpu") if interpreter.is_interpreted(source) else declared
    with code.running():
        calling = WithReference(function, declared, source or name)
    sources = {role: _source_given(value) for role, value in given.items()}
    declared = replace(declared, op=calling.op.name, device=calling.device)
    return replace(
        _path(calling, declared, name, source, code),
        source=with_parts(source, sources) if source and all(sources.values()) else "",
        fused=bool(calling.arguments.like_x),
        backward=calling.differentiates,
        accelerated=False,
        reference=calling,
        script=loading_lines("kernel", source, name),
        reference_script=(
            loading_lines("reference", sources["reference"], "reference", source)
            if "reference" in sources
            else "reference = kernel.declaration.reference"
        ),
    )


def _torchs_op(function: Any) -> str:
    """The op of one of torch's own functions or layers, or of a subclass; or else empty."""
    while isinstance(function, partial):
        function = function.func
    own = {
        getattr(each, "__name__", "")
        for each in getattr(function, "__mro__", [function])
        if str(getattr(each, "__module__", "")).startswith("torch.nn")
    }
    return next((op.name for op in NORMS.values() if own & {op.name, *op.modules}), "")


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

    def redeclared(changes: Mapping[str, Any]) -> KernelPath:
        if as_given.op and changes.get("op", as_given.op) != as_given.op:
            raise InputError(f"{name} computes {as_given.op}, and not {changes['op']}")
        return _as_declared(function, as_given.with_options(changes), name, source, code)

    script = loading_script(source, name, declared, calling.expression)
    return replace(_path(calling, declared, name, source, code), redeclared=redeclared, script=script)


def _path(
    calling: "Calling | WithReference", declared: Declaration, name: str, source: str, code: UserCode
) -> KernelPath:
    is_interpreted = interpreter.is_interpreted(source)

    def run(case: Case) -> Outputs:
        with code.running():
            if is_interpreted:
                with interpreter.declining_gaps():
                    return replace(calling.run(case), seconds=None)
            outputs = calling.run(case)
        return replace(outputs, notes=(_UNLABELLED,)) if interpreter.is_chosen() else outputs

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
        signature_mismatch=calling.signature_mismatch,
        source=source,
        source_digest=_source_digest(source),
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


def _source_given(value: Any) -> str:
    if isinstance(value, str):
        return absolute_source(value)
    return source_of(value) if callable(value) else ""


def given_kernel(
    kernel: Any, interpret: bool = False, reference: Any = None, example: Any = None
) -> str | KernelPath:
    """What to give an executor for a callable, FILE.py:NAME or MODULE:NAME, with what goes with it."""
    given = {
        role: value for role, value in (("reference", reference), ("example", example)) if value is not None
    }
    sources = {role: _source_given(value) for role, value in given.items()}
    if interpret:
        if not all(sources.values()):
            raise InputError(
                "the interpreter runs in a new process, so the reference and the example must be functions "
                "at the top level of a file, or be declared there with @bnaudit.kernel"
            )
        return interpreter.interpreted(with_parts(_source_given(kernel), sources))
    if not isinstance(kernel, str):
        return path_of(kernel, **given)
    source = absolute_source(kernel)
    return with_parts(source, sources) if all(sources.values()) else load_kernel(source, **given)


def load_kernel(source: str, **given: Any) -> KernelPath:
    import torch

    source, parts = taken_from(absolute_source(source))
    if interpreter.is_interpreted(source):
        interpreter.start()
    plain = source.removesuffix(interpreter.SUFFIX)
    with torch.random.fork_rng(()):  # so that every worker gets the same example, and the same parameters
        torch.manual_seed(0)
        (function, code), name = import_source(plain), plain.rpartition(":")[2]
        if isinstance(function, KernelPath):  # a stand-in, which thus cannot take a built-in path's name
            return replace(function, name=KERNEL_PREFIX + name, source=source, isolated=False)
        return path_of(function, source, default_name=name, code=code, **parts | given)
