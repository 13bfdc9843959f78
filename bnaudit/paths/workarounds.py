"""Changes that a caller can make to a call's arguments. The line that is tried is the line in the script."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bnaudit.cases.case import INPUTS, Case, Outputs
from bnaudit.norms.ops import OPS, Op
from bnaudit.norms.outputs import OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS

_VECTORS = "weight, bias{running}"  # filled in for the op


@dataclass(frozen=True)
class Change:
    words: str
    code: str  # Python, on torch tensors under their argument names. An absent one is None
    numpy_code: str = ""  # the same for a script that passes dtypes by name
    layout: str = ""  # that the path must take
    dtype: str = ""  # likewise
    needs_channels: bool = False  # as a batch norm has them
    reshapes: bool = False

    def torch_code(self, op: Op) -> str:
        return self.code.format(running=f", {_RUNNING}" if op.has_running else "")

    def around(self, run: Callable[[Case], Outputs], case: Case) -> Outputs:
        """Run the changed call, and give its outputs the shapes and dtypes that the caller had before."""
        import torch

        from bnaudit.paths.torch_tensors import tensors_of, to_numpy, to_torch

        before = tensors_of(case)
        names: dict[str, Any] = {**dict.fromkeys(INPUTS), **before, "momentum": case.momentum, "torch": torch}
        exec(self.torch_code(OPS[case.op]), names)
        after = {name: names[name] for name in INPUTS if names[name] is not None}
        arrays: dict[str, Any] = {name: to_numpy(tensor) for name, tensor in after.items()}
        offsets = {name: start for name, tensor in after.items() if (start := tensor.storage_offset())}
        frozen = tuple(name for name in case.frozen if name in after and not after[name].requires_grad)
        guards = {name: length for name, length in case.guards.items() if after[name] is before[name]}
        placed = replace(case, **arrays, storage_offsets=offsets, guards=guards, layout="")
        outputs = run(replace(placed, momentum=names["momentum"], frozen=frozen))
        restored = {name: array for name, array in outputs.arrays.items() if name in SAVED_STATISTICS}
        for name, array in outputs.arrays.items():
            if (like := before.get(model := OUTPUTS[name].input)) is not None:
                # Only what the change did is undone, so that an output of the wrong kind stays so.
                tensor = None if array is None else to_torch(array)
                if tensor is not None and (tensor.dtype, tensor.shape) == (
                    after[model].dtype,
                    after[model].shape,
                ):
                    array = to_numpy(tensor.to(like.dtype).reshape(like.shape))
                restored[name] = array
        return replace(outputs, arrays=restored)


def _each(names: str, expression: str) -> str:
    """A line that replaces each tensor `t` that is given."""
    if "," not in names:
        return f"{names} = {names} if {names} is None else {names}{expression.removeprefix('t')}"
    return f"{names} = (t if t is None else {expression} for t in ({names}))"


def _widened(dtype: str, long_name: str) -> Change:
    return Change(
        f"Run the layer in {dtype}, and cast the results back",
        _each(f"x, dy, z, {_VECTORS}", f"t.to(torch.{long_name})"),
        f'dtype = parameter_dtype = "{long_name}"',
        dtype=dtype,
    )


_COPY = "t.clone(memory_format=torch.contiguous_format)"
_RUNNING = ", ".join(RUNNING_STATISTICS)
# The least intrusive first.
CHANGES = {
    "contiguous running": Change(
        "Call .contiguous() on running_mean and running_var (and in training, copy them back)",
        _each(_RUNNING, "t.contiguous()"),
    ),
    "contiguous parameters": Change(
        "Call .contiguous() on weight and bias", _each("weight, bias", "t.contiguous()")
    ),
    "contiguous x": Change("Call .contiguous() on x", "x = x.contiguous()", layout="contiguous"),
    "contiguous dy": Change(
        "Make dy contiguous, with y.register_hook(torch.Tensor.contiguous)",
        _each("dy", "t.contiguous()"),
        layout="contiguous",
    ),
    "contiguous": Change(
        "Call .contiguous() on x, and y.register_hook(torch.Tensor.contiguous) for dy",
        _each("x, dy", "t.contiguous()"),
        layout="contiguous",
    ),
    "copies": Change(
        "Copy x and dy with .clone(memory_format=torch.contiguous_format)",
        _each("x, dy, z", _COPY),
        layout="contiguous",
    ),
    "copies of all": Change(
        "Pass contiguous copies of every tensor (and in training, copy the running statistics back)",
        _each(f"x, dy, z, {_VECTORS}", _COPY),
        layout="contiguous",
    ),
    "channels_last": Change(
        "Make x and dy channels-last",
        _each("x, dy, z", "t.movedim(1, -1).contiguous().movedim(-1, 1)"),
        layout="channels_last",
    ),
    "fp32 parameters": Change(
        "Keep the parameters in fp32 (if there are none, pass an fp32 weight of ones)",
        f"{_each(_VECTORS, 't.float()')}\n"
        "if weight is bias is None: weight, bias = (x.new_full(x.shape[1:2], v).float() for v in (1, 0))",
        'parameter_dtype = "float32"',
        needs_channels=True,
    ),
    "fp32 weights": Change(
        "Keep the parameters in fp32", _each(_VECTORS, "t.float()"), 'parameter_dtype = "float32"'
    ),
    "other momentum": Change("Pass 1 - momentum", "momentum = 1 - momentum", "momentum = 1 - momentum"),
    "every gradient": Change(
        "Let x, weight and bias all require gradients", _each("x, weight, bias", "t.requires_grad_()")
    ),
    "one thread": Change("Run it on one thread", "torch.set_num_threads(1)", "THREADS = 1"),
    "rank 4": Change(
        "Reshape x and dy to (N, C, -1, 1)",
        _each("x, dy, z", "t.reshape(*t.shape[:2], -1, 1)"),
        needs_channels=True,
        reshapes=True,
    ),
    "rank 3": Change(
        "Reshape x and dy to (N, C, -1)",
        _each("x, dy, z", "t.reshape(*t.shape[:2], -1)"),
        needs_channels=True,
        reshapes=True,
    ),
    "fp32": _widened("fp32", "float32"),
    "fp64": _widened("fp64", "float64"),
}
