"""What a diagnosis needs of a call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.paths.base import KernelPath
from bnaudit.results.workloads import Grading

TRIED = "layer"  # the name of the copy, in the model that a fix is tried on


def changed(layer: nn.Module, code: str) -> nn.Module:
    """After the very code that is offered."""
    names: dict[str, Any] = {"model": nn.ModuleDict({TRIED: layer}), "torch": torch}
    exec(code, names)
    return layer


class Replay(ABC):
    x: Tensor  # with a row's values on its last axis, unless the op has channels
    op: str
    layout: str
    plain_forward: str  # the source of a `forward` that computes the layer's formula, if one is known

    @property
    def size(self) -> int:
        return self.x.numel()

    @abstractmethod
    def attempt(self, code: str = "") -> Grading:
        """Make the call on a new copy of the layer, once `code` has changed that."""

    @abstractmethod
    def paths(self) -> Sequence[KernelPath]:
        """The layer as a kernel, for a sweep's experiments."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The fields of a Recipe that the call itself gives."""
