"""A case as the arguments of a user's kernel. Each follows x by what it is in the example."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_unflatten

from bnaudit.bounds.bounded import is_discrete, is_half
from bnaudit.bounds.calls import Call, Tensors
from bnaudit.cases.case import GAP_VALUE, Case
from bnaudit.paths.user.reference.axes import Axis

_JITTER = 0.4  # the width of the noise on a vector that is constant


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and not is_discrete(value.dtype)


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Floats are picked at random, since a period could hide an index that slips. Others keep their order."""
    own = tensor.shape[axis]
    if size == own:
        return tensor
    places = torch.arange(size) % own
    if is_float(tensor):
        places = torch.randint(own, (size,), generator=torch.Generator().manual_seed(axis))
    return tensor.index_select(axis, places.to(tensor.device))


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The example, and the part that each of its values plays."""

    names: tuple[str, ...]  # of the arguments
    structure: TreeSpec
    leaves: dict[str, Any]  # of the arguments, by name
    state: Tensors  # a module's
    is_state_shared: bool  # so that its values may be varied
    slots: dict[str, str]  # the names of those that stand for a case's x, z, weight, bias and eps
    like_x: list[str]  # the other inputs of x's shape
    buffers: list[str]  # that are written and never read
    axes: list[Axis] = field(default_factory=list)  # of x
    channel_axis: int = -1

    @property
    def values(self) -> dict[str, Any]:
        return self.leaves | self.state

    @property
    def x(self) -> Tensor:
        x: Tensor = self.leaves[self.slots["x"]]
        return x

    def _in_dtype_of(self, x: Tensor, name: str) -> torch.dtype:
        """In an fp32 example a single number, such as a quantiser's scale, is taken to stay fp32."""
        own: Tensor = self.values[name]
        follows = own.dtype == self.x.dtype and (own.numel() > 1 or is_half(own.dtype))
        return x.dtype if follows else own.dtype

    def _following(self, name: str, x: Tensor) -> Any:
        """An argument as the example has it, but for the sizes that follow x, and the dtype."""
        value = self.values[name]
        for size, axis in zip(x.shape, self.axes, strict=True):
            for each in (each for each in axis.followers if each.name == name):
                value = size if each.axis is None else resized(value, each.axis, size // each.divisor)
        if not isinstance(value, Tensor):
            return value
        value = value.detach().to(x.device, self._in_dtype_of(x, name), copy=True)
        if name in self.buffers:  # so that what is not written shows
            return value.fill_(math.nan if is_float(value) else GAP_VALUE)
        is_vector = is_float(value) and value.shape == (x.shape[self.channel_axis],)
        is_free = name in self.leaves or self.is_state_shared
        if (
            is_vector and is_free and len(self.values[name].unique()) == 1
        ):  # as in a new layer, which would hide faults
            generator = torch.Generator().manual_seed(list(self.values).index(name))
            noise = (torch.rand(len(value), generator=generator) - 0.5) * _JITTER
            value += noise.to(value) * (value + (value == 0))
        return value

    def around(self, given: dict[str, Any]) -> Call:
        """`given` has x, and may have others of a case's values."""
        x, own = given["x"], {name: given[slot] for slot, name in self.slots.items() if slot in given}
        z = given.get("z", x).detach()
        for at, name in enumerate(name for name in self.like_x if name not in own):
            moved = z.flip(-1).roll(at + 1, -1)
            own[name] = moved.to(self._in_dtype_of(x, name)).contiguous()
        every = {name: own[name] if name in own else self._following(name, x) for name in self.values}
        args = tree_unflatten([every[name] for name in self.leaves], self.structure)
        return Call(self.names, args, {}, {name: every[name] for name in self.state})

    def call(self, case: Case, tensors: Tensors) -> Call:
        """`tensors` are the case's own, or another batch."""
        call = self.around(tensors | {"eps": case.eps})
        frozen = [self.slots[slot] for slot in case.frozen if slot in self.slots]
        for name, tensor in call.tensors.items():
            is_wanted = case.dy is not None and case.autograd == "enabled" and name not in frozen
            tensor.requires_grad_(is_wanted and self.values[name].requires_grad)
        drawn = [tensors[name] for name in ("dy", "dsum") if name in tensors]

        def gradient(at: int, output: Tensor) -> Tensor:
            if at < len(drawn) and (output.shape, output.dtype) == (drawn[at].shape, drawn[at].dtype):
                return drawn[at]
            values = drawn[0].flatten() if drawn[0].numel() else drawn[0].new_ones(1)
            places = (torch.arange(output.numel(), device=values.device) + at) % len(values)
            return values[places].view(output.shape).to(output.dtype)

        return replace(call, gradient=gradient)
