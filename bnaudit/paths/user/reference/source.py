"""A case's arguments as Python source, for a finding's script."""

import io
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bnaudit.cases.case import GAP_VALUE, CallSource, Case
from bnaudit.floats.arrays import Array
from bnaudit.norms.outputs import RETURNED
from bnaudit.paths.torch_tensors import OnDevice
from bnaudit.paths.user.reference.probing import Probe

_MOST_NUMBERS = 128  # in one tensor; more go to a file beside the script
_TAKEN = {"kernel", "reference", "example", "torch", "numpy", "sys", "got", "expected", RETURNED}
_LAID_OUT = f"""\
def laid_out(t, strides, offset):
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(t.shape, strides))
    memory = t.new_full((length,), {GAP_VALUE:g})
    memory[torch.arange(length).as_strided(t.shape, strides, offset)] = t
    return memory.as_strided(t.shape, strides, offset).detach()"""


@dataclass
class _Variable:
    name: str

    def __repr__(self) -> str:
        return self.name


def _variable(name: str) -> str:
    plain = re.sub(r"\W+", "_", name).strip("_")
    return plain if plain.isidentifier() and plain not in _TAKEN else f"the_{plain}"


def _tensor(name: str, tensor: Tensor, in_file: dict[str, Array]) -> str:
    values = (tensor.detach().float() if tensor.is_floating_point() else tensor).cpu().numpy()
    digits = 9 if tensor.itemsize > 2 else 5  # which tell every value of the format apart
    numbers = f'numpy.load(__file__.removesuffix(".py") + ".npz")["{name}"]'
    if 0 < values.size <= _MOST_NUMBERS and np.isfinite(values).all():
        shown = (
            np.vectorize(lambda value: float(f"{value:.{digits}g}"))(values)
            if tensor.is_floating_point()
            else values
        )
        numbers = repr(shown.tolist())
    else:
        in_file[name] = values
    device = "" if tensor.is_cpu else f", device={str(tensor.device)!r}"
    text = f"torch.tensor({numbers}, dtype={tensor.dtype}{device})"
    if tensor.storage_offset() or tensor.stride() != torch.empty(tensor.shape, device="meta").stride():
        text = f"laid_out({text}, {tensor.stride()}, {tensor.storage_offset()})"
    return f"{name} = {text}{'.requires_grad_()' if tensor.requires_grad else ''}"


def source_of_call(probe: Probe, case: Case, device: str) -> CallSource:
    call = probe.arguments.call(case, OnDevice(case, device).tensors)
    variables = {name: _variable(name) for name in call.tensors}
    tensors = {variables[name]: tensor for name, tensor in call.tensors.items()}
    gradients, returned = {}, probe.forward(call.copy())
    for name in probe.interface.differentiated if case.dy is not None else ():
        gradients[name] = _variable(f"grad_{name}")
        tensors[gradients[name]] = call.gradient(probe.interface.returned.index(name), returned[name])
    in_file: dict[str, Array] = {}
    lines = [_tensor(name, tensor, in_file) for name, tensor in tensors.items()]
    lines[:0] = [_LAID_OUT] if any("= laid_out(" in line for line in lines) else []
    for name, owner, key in probe.state.places():
        kind = "parameter" if isinstance(probe.state.tensors[name], torch.nn.Parameter) else "buffer"
        held = f"{owner}.get_{kind}({key!r})"
        lines.append(f"{held}.data = {variables[name]}.data")
        lines.append(f"{variables[name]} = {held}.requires_grad_({variables[name]}.requires_grad)")
    by_id = {id(tensor): _Variable(variables[name]) for name, tensor in call.arguments.items()}
    lines.append(f"example = {tree_map_only(Tensor, lambda tensor: by_id[id(tensor)], call.args)!r}")
    archive = io.BytesIO()
    if in_file:
        np.savez_compressed(archive, **in_file)  # type: ignore[arg-type]
    return CallSource(lines, variables, gradients, archive.getvalue() or None)
