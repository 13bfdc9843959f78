"""Calling a kernel as its reference was called, and gathering its results under the same names."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bnaudit.bounds.calls import (
    Call,
    Function,
    Tensors,
    gradients,
    is_differentiable,
    leaves_behind,
    named_tensors,
)
from bnaudit.bounds.module_state import ModuleState
from bnaudit.cases.case import SignatureError
from bnaudit.floats.tensors import equal_bits
from bnaudit.norms.outputs import RETURNED, UPDATED
from bnaudit.wording import counted


class NoGradientError(SignatureError):
    """The reference differentiates a full-size output, and the kernel does not."""


@dataclass(frozen=True)
class Interface:
    """What a reference gives, by name."""

    returned: tuple[str, ...]
    aliases: tuple[str, ...]  # those that are its own arguments again
    differentiated: tuple[str, ...]  # those through which gradients pass
    optional: tuple[str, ...]  # those of them that are smaller than the largest, as statistics and scales are
    written: tuple[str, ...]  # the arguments and buffers that it updates
    captured: Tensors  # that require gradients, and are neither
    has_unnamed_writes: bool


@dataclass
class Results:
    """A kernel's."""

    tensors: Tensors
    constant: frozenset[str] = frozenset()  # the optional outputs that it does not differentiate
    changed: list[str] = field(default_factory=list)  # inputs that the reference leaves alone


def is_among(tensor: Tensor, others: Collection[Tensor]) -> bool:
    return any(tensor.is_set_to(other) for other in others if other.device == tensor.device)


def is_one_of(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _paired(returned: Tensors, inputs: Tensors, interface: Interface) -> Tensors:
    """A kernel's outputs, under the names of the reference's. Either may return an `out` buffer or not."""
    names = list(interface.returned)
    if returned.keys() == set(names):
        return {name: returned[name] for name in names}
    tensors = list(returned.values())
    if len(tensors) != len(names):
        names = [name for name in names if name not in interface.aliases]
        tensors = [tensor for tensor in tensors if not is_among(tensor, inputs.values())]
    if len(tensors) != len(names):
        raise SignatureError(
            f"the kernel returns {counted(len(returned), 'tensor')}, and its reference "
            f"{len(interface.returned)}; wrap one of them, so that they return the same"
        )
    return dict(zip(names, tensors, strict=True))


def results_of(
    kernel: Function, state: ModuleState, call: Call, interface: Interface, *, in_kernel: bool = True
) -> Results:
    """The kernel gets the call's own tensors."""
    before = {name: t.detach().clone() for name, t in call.tensors.items()}
    with state.holding(call.state, in_kernel=in_kernel) as held:
        inputs, leaves = call.arguments | held(), call.leaves(held())
        returned = _paired(named_tensors(RETURNED, kernel(*call.args, **call.kwargs)), inputs, interface)
        wanted = [name for name in interface.differentiated if name in returned]
        constant = frozenset(name for name in wanted if not is_differentiable(returned[name]))
        if lacking := [
            name for name in constant if name not in interface.optional and returned[name].itemsize > 1
        ]:
            raise NoGradientError(f"the kernel's {lacking[0]} has no gradient, though its reference's has")
        outputs = {name: returned[name] for name in wanted if name not in constant}
        reached = leaves_behind([*outputs.values()])
        # A function may use its own copies of a module's tensors, or of those that the reference captures.
        shared = {
            name: tensor
            for name, tensor in (leaves | interface.captured).items()
            if name in call.arguments or name in state.keys or is_one_of(tensor, reached)
        }
        pairs = [(t, call.gradient(interface.returned.index(name), t)) for name, t in outputs.items()]
        tensors = returned | (gradients(shared, pairs) if wanted else {})
        after = {name: tensor.detach() for name, tensor in (call.arguments | held()).items()}
    changed = [name for name, tensor in after.items() if not equal_bits(tensor, before[name])]
    is_its_own = {*call.arguments, *state.keys, *changed}
    tensors |= {UPDATED + name: after[name] for name in interface.written if name in is_its_own}
    # A function that stands for a module need not keep its counters.
    counters = (
        [] if state.is_of_reference else [n for n, t in call.state.items() if not t.is_floating_point()]
    )
    dense = {name: t if t.layout == torch.strided else t.to_dense() for name, t in tensors.items()}
    return Results(dense, constant, [name for name in changed if name not in (*interface.written, *counters)])
