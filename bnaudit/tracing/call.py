"""One normalisation call of a model, as the audit and the watch both record it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from bnaudit.cases.case import CallSpec, Case
from bnaudit.cases.recipe import DENSE_LAYOUTS
from bnaudit.cases.strides import element_strides
from bnaudit.floats.arrays import Array
from bnaudit.norms.ops import OPS, Grouping, grouping
from bnaudit.norms.outputs import GRADIENT_SUMS
from bnaudit.paths.builtin.torch_cpu import TORCH_CPU
from bnaudit.paths.torch_tensors import moved, to_numpy

OWN_CODE = "its own code"


@dataclass(frozen=True, eq=False, kw_only=True)
class CapturedCall(CallSpec):
    """x and dy are the model's own tensors; the statistics are from before the call."""

    x: Tensor
    vectors: dict[str, Tensor]  # those of VECTORS that it has
    dy: Tensor | None = None
    outputs: dict[str, Tensor] = field(default_factory=dict)  # what the model's own kernel gave
    boundary: nn.Module | None = None  # the layer, where it computes this itself and calls no operator
    is_over_channels: bool = False  # that layer normalises its axis 1, which is the last axis here
    autocast: torch.dtype | None = None  # that was in force
    name: str = ""
    kind: str = ""
    keep: tuple[str, ...] = ()  # what keep_batchnorm_fp32 must be given to keep it
    sources: dict[str, str] = field(default_factory=dict)  # the model's name for each vector that has one

    @property
    def n(self) -> int:
        return self.grouping.n

    @property
    def grouping(self) -> Grouping:
        return grouping(self.op, tuple(self.x.shape), self.groups, self.training)

    @property
    def units(self) -> int:
        """How many parts it has that can be judged alone: channels, groups of them, or rows."""
        return self.grouping.view[OPS[self.op].has_channels]

    @property
    def layout(self) -> str:
        strides = {tensor.stride() for tensor in (self.x, self.dy) if tensor is not None}
        shape = tuple(self.x.shape)
        return next((n for n in DENSE_LAYOUTS if strides == {element_strides(n, shape)[0]}), "strided")

    @property
    def kernel(self) -> str:
        """What computes it: a path's name where there is one."""
        if self.boundary is not None:
            return OWN_CODE
        if self.x.is_cpu:
            other = "channels_last" if self.x.movedim(1, -1).is_contiguous() else "strided"
            return f"{TORCH_CPU}.{'contiguous' if self.x.is_contiguous() else other}"
        return f"torch on {self.x.device.type}"

    def like_x(self, gradient: Tensor) -> Tensor:
        """A full-size gradient as autograd hands it over, with the axes of x."""
        if self.is_over_channels:
            return gradient.reshape(self.x.movedim(-1, 1).shape).movedim(1, -1)
        return gradient.reshape(self.x.shape)

    def part(self, units: Sequence[int]) -> "CapturedCall":
        """A copy of a few units, on the host."""
        return replace(
            self,
            x=self.cut({"x": self.x}, units)["x"],
            vectors=self.cut(self.vectors, units),
            outputs=self.cut(self.outputs, units),
            dy=None if self.dy is None else self.cut({"dy": self.dy}, units)["dy"],
            groups=self.groups and len(units),
        )

    def cut(self, tensors: Mapping[str, Tensor], units: Sequence[int]) -> dict[str, Tensor]:
        """Only these leave the device. A parameter's gradient over the last axis needs every row."""
        if not OPS[self.op].has_channels:
            is_whole = len(units) == self.units
            kept = {name: t.detach() for name, t in tensors.items() if is_whole or name not in GRADIENT_SUMS}
            rows = {
                name: t if t.ndim == 1 or is_whole else t.reshape(-1, self.n)[list(units)]
                for name, t in kept.items()
            }
            return {name: moved(tensor, "cpu") for name, tensor in rows.items()}
        members = self.grouping.view[2]

        index = torch.tensor([unit * members + k for unit in units for k in range(members)], device="cpu")

        def few(tensor: Tensor, axis: int) -> Tensor:
            if tensor.is_cpu and tensor.is_contiguous():  # index_select would copy any other whole
                return tensor.detach().index_select(axis, index)
            return torch.cat([tensor.detach().narrow(axis, unit * members, members) for unit in units], axis)

        return {name: moved(few(t, int(t.ndim > 1)), "cpu") for name, t in tensors.items()}

    def as_case(self, convert: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> Case:
        """With contiguous arrays, each converted first."""
        tensors = {"x": self.x, **self.vectors, **({} if self.dy is None else {"dy": self.dy})}
        arrays = {name: dense_array(convert(name, tensor)) for name, tensor in tensors.items()}
        return Case(**arrays, **self.spec())  # type: ignore[arg-type]


def in_rows(x: Tensor, axes: int) -> Tensor:
    """With its last few axes as one, and one to four before that."""
    x = x.flatten(-axes)
    return x[None] if x.ndim == 1 else x.flatten(0, max(x.ndim - 5, 0))


def dense_array(tensor: Tensor) -> Array:
    tensor = tensor.contiguous()
    return to_numpy(tensor.flatten(4) if tensor.ndim > 5 else tensor)
