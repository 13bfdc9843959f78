"""Running a case in a library that takes NumPy arrays, by the same source that a finding's script holds.

Such a path is one `prepare` function. It imports its library, and may use what _SCRIPT_IMPORTS names but
nothing else, since its text is copied into standalone scripts.
"""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from bnaudit.cases.case import INPUTS, Case, Outputs
from bnaudit.floats.arrays import format_of
from bnaudit.floats.formats import FP32
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.paths.base import NO_SEQUENCES, KernelPath
from bnaudit.system.extras import install_hint

# Given the arguments of a script's `run`, `threads` and `only_y` as attributes, it returns a function that
# computes the outputs, the name of what that runs, and the number of threads that the library really has.
Prepared = tuple[Callable[[], dict[str, Any]], str, int]

_SCRIPT_IMPORTS = f"""\
import os
import time
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

Prepared = tuple  # what computes the outputs, its name, and the threads that it has
RUNNING_STATISTICS = {RUNNING_STATISTICS}
"""
_SCRIPT_RUN = """\
def run(x, weight, bias, running_mean, running_var, dy, z, training, momentum, eps, dtype, parameter_dtype):
    call = SimpleNamespace(**locals(), threads=globals().get("THREADS", 1))
    call.only_y = globals().get("ONLY_Y", False)
    call.op, call.groups = globals().get("OP", ("batch_norm", 0))
    call.normalized_shape = globals().get("NORMALIZED_SHAPE", x.shape[-1:])
    return call_library({prepare}, call, channel_axis={channel_axis})[0]
"""


@dataclass(frozen=True)
class Library:
    extra: str  # in pyproject.toml
    packages: dict[str, str]  # import name: the name that it is installed under

    def why_missing(self, dtype: str = "") -> str | None:
        """Why the library cannot be used, or None. It imports nothing, since these take seconds to load."""
        # A mere folder of that name on sys.path has a spec too, but no origin.
        missing = [name for name in self.packages if not getattr(find_spec(name), "origin", None)]
        if not missing:
            return None
        return f"needs {' and '.join(missing)}; {install_hint(self.extra)}"

    def versions(self) -> dict[str, str]:
        return {name: _installed_version(package) for name, package in self.packages.items()}


def _installed_version(package: str) -> str:
    for build in ("", "-cpu", "-gpu"):
        for distribution in metadata.distributions(name=package + build):
            return distribution.version
    return "unknown"


def call_library(
    prepare: Any, call: SimpleNamespace, channel_axis: int
) -> tuple[dict[str, Any], str, int, float]:
    """Give a library the same values in its own layout, and bring its outputs back to (N, C, ...)."""
    if call.dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    for name in ("x", "dy", "z"):
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, np.ascontiguousarray(np.moveaxis(tensor, 1, channel_axis), call.dtype))
    call.weight, call.bias = (
        v if v is None else np.asarray(v, call.parameter_dtype) for v in (call.weight, call.bias)
    )
    axis = -1 if call.op in ("layer_norm", "rms_norm") else channel_axis
    tracked, ones = call.running_mean is not None, np.ones(call.x.shape[axis])
    if call.weight is None and call.bias is None and not tracked:
        call.parameter_dtype = call.dtype
    # Every one of these libraries requires running statistics.
    statistics = (call.running_mean, call.running_var) if tracked else (0 * ones, ones)
    call.running_mean, call.running_var = (np.array(v, call.parameter_dtype) for v in statistics)
    shape, sizes = call.x.shape, call.normalized_shape
    for name in ("x", "dy", "weight", "bias") if sizes[1:] else ():
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, tensor.reshape(*tensor.shape[:-1], *sizes))
    compute, implementation, threads = prepare(call)
    start = time.perf_counter()
    computed = compute()
    seconds = time.perf_counter() - start
    wanted = [name for name in computed if tracked or name not in RUNNING_STATISTICS]
    missing = {name: None for name in wanted if computed[name] is None}
    wanted = [name for name in wanted if name not in missing]
    outputs = {name: np.asarray(computed[name]).copy() for name in wanted}  # the library may reuse its memory
    if sizes[1:]:
        outputs = {name: t.reshape(shape if t.ndim > len(sizes) else -1) for name, t in outputs.items()}
    outputs = {name: np.moveaxis(t, channel_axis, 1) if t.ndim > 1 else t for name, t in outputs.items()}
    return outputs | missing, implementation, threads, seconds


def _run(prepare: Callable[[SimpleNamespace], Prepared], channel_axis: int, case: Case) -> Outputs:
    import torch

    given = case.tensors()
    parameter_format = next((format_of(t) for t in given.values() if t.ndim == 1), FP32)
    call = SimpleNamespace(
        **dict.fromkeys(INPUTS) | given,
        op=case.op,
        groups=case.groups,
        normalized_shape=case.options().get("normalized_shape", ()),
        training=case.training,
        momentum=case.momentum,
        eps=case.eps,
        dtype=case.format.long_name,
        parameter_dtype=parameter_format.long_name,
        threads=torch.get_num_threads(),
        only_y=case.autograd != "enabled",
    )
    try:
        outputs, implementation, threads, seconds = call_library(prepare, call, channel_axis)
    except ImportError as error:  # a broken install says nothing about the kernel
        raise NotImplementedError(f"its library is installed but does not load: {error}") from error
    if threads == call.threads:
        return Outputs(outputs, implementation, seconds)
    note = f"ran on {threads} thread(s), not {call.threads}: this library fixes the count when it starts"
    return Outputs(outputs, implementation, notes=(note,))


def _script(prepare: partial[Prepared], helpers: Sequence[Callable[..., Any]], channel_axis: int) -> str:
    options = "".join(f", {key}={value!r}" for key, value in prepare.keywords.items())
    run = _SCRIPT_RUN.format(prepare=f"partial({prepare.func.__name__}{options})", channel_axis=channel_axis)
    functions = [inspect.getsource(f) for f in (*helpers, prepare.func, call_library)]
    return "\n\n".join([_SCRIPT_IMPORTS, *functions, run])


def library_path(
    name: str,
    summary: str,
    library: Library,
    prepare: partial[Prepared],
    *,
    layout: str,
    helpers: Sequence[Callable[..., Any]] = (),
    in_other_ops: Mapping[str, Any] | None = None,
    **declared: Any,
) -> KernelPath:
    """The path that calls `prepare` with tensors in `layout`. `helpers` are the functions that it needs.

    If it computes the other ops too, `in_other_ops` has what it then declares.
    """

    def in_layout(layout: str) -> dict[str, Any]:
        axis = {"contiguous": 1, "channels_last": -1}[layout]
        return {
            "run": partial(_run, prepare, axis),
            "layouts": (layout,),
            "script": _script(prepare, helpers, axis),
        }

    def in_other_op(op: str) -> dict[str, Any]:
        """These libraries' instance norms have no running statistics."""
        own = in_layout("contiguous" if not OPS[op].has_channels else layout)
        return own | ({"modes": ("train",)} if OPS[op].has_running else {}) | dict(in_other_ops or {})

    defaults: dict[str, Any] = {
        "why_unavailable": library.why_missing,
        "libraries": library.versions,
        "lacks": NO_SEQUENCES,
    }
    return KernelPath(
        name,
        summary=summary,
        on_request=True,
        isolated=True,  # also keeps the library's process-wide settings out of the user's session
        script_arrays="numpy",
        in_other_op=None if in_other_ops is None else in_other_op,
        **in_layout(layout) | defaults | declared,
    )
