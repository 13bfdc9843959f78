"""Comparing torch tensors, and taking their gradients, without a change to any bit or stride."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def equal_bits(first: Tensor, second: Tensor) -> bool:
    """Compared where they are. Unlike values, the bits of two NaNs can be equal."""
    pair = (t.detach().resolve_neg().view(_INTEGERS[min(t.itemsize, 8)]) for t in (first, second))
    return first.dtype == second.dtype and torch.equal(*pair)


class _Loss(torch.autograd.Function):
    """A scalar whose gradient is dy, strides and all. Handing dy to autograd itself would import SymPy."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, dy: Tensor) -> Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None]:
        return ctx.dy, None


def gradients_of(leaves: Mapping[str, Tensor], *outputs: tuple[Any, Any]) -> dict[str, Tensor]:
    """Each output comes with its own gradient."""
    losses = [_Loss.apply(*pair) for pair in outputs if pair[0].requires_grad]  # type: ignore[no-untyped-call]
    gradients = torch.autograd.grad(losses, list(leaves.values()), allow_unused=True)
    # To autograd, no gradient means zero, which is the right answer at times: for x when n is 1, say.
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }
