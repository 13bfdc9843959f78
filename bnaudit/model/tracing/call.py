"""One batch-norm call of a model, as the audit and the watch both record it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from bnaudit.arrays import Array
from bnaudit.case import Case
from bnaudit.paths.builtin.torch_cpu import TORCH_CPU
from bnaudit.paths.torch_tensors import moved, to_numpy
from bnaudit.recipe import DENSE_LAYOUTS
from bnaudit.strides import element_strides

OWN_CODE = "its own code"


@dataclass(frozen=True, eq=False, kw_only=True)
class CapturedCall:
    """x and dy are the model's own tensors; the statistics are from before the call."""

    x: Tensor
    vectors: dict[str, Tensor]  # those of VECTORS that it has
    training: bool
    momentum: float
    eps: float
    relu: bool = False
    dy: Tensor | None = None
    outputs: dict[str, Tensor] = field(default_factory=dict)  # what the model's own kernel gave
    boundary: nn.Module | None = None  # the layer, where it computes this itself and calls no operator
    name: str = ""
    kind: str = ""
    keep: tuple[str, ...] = ()  # what keep_batchnorm_fp32 must be given to keep it
    sources: dict[str, str] = field(default_factory=dict)  # the model's name for each vector that has one

    @property
    def n(self) -> int:
        return self.x.numel() // self.x.shape[1]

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

    def in_channels(self, channels: Sequence[int]) -> "CapturedCall":
        """A copy of a few channels, on the host."""
        return replace(
            self,
            x=channels_of(self.x, channels),
            vectors={name: channels_of(vector, channels) for name, vector in self.vectors.items()},
            outputs={name: channels_of(output, channels) for name, output in self.outputs.items()},
            dy=None if self.dy is None else channels_of(self.dy, channels),
        )

    def as_case(self, convert: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> Case:
        """With contiguous arrays, each converted first."""
        tensors = {"x": self.x, **self.vectors, **({} if self.dy is None else {"dy": self.dy})}
        arrays = {name: dense_array(convert(name, tensor)) for name, tensor in tensors.items()}
        options = {name: getattr(self, name) for name in ("training", "relu", "eps", "momentum")}
        return Case(**arrays, **options)  # type: ignore[arg-type]


def channels_of(tensor: Tensor, channels: Sequence[int]) -> Tensor:
    """Only these leave the device. index_select would first copy a channels-last tensor whole."""
    axis = int(tensor.ndim > 1)
    return moved(torch.stack([tensor.detach().select(axis, channel) for channel in channels], axis), "cpu")


def dense_array(tensor: Tensor) -> Array:
    tensor = tensor.contiguous()
    return to_numpy(tensor.flatten(4) if tensor.ndim > 5 else tensor)
