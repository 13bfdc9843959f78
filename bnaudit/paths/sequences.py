"""The other calls that a layer gets around the one that is judged.

A finding's script holds the source of `in_sequence`, so it uses only torch.
"""

from collections.abc import Callable
from typing import Any

import torch


def in_sequence(kernel: Callable[..., Any], sequence: str) -> Callable[..., Any]:
    """The kernel, with other calls on the same parameters and running statistics."""

    def other_batch(t: torch.Tensor, axis: int) -> torch.Tensor:
        """Channels-last if t is, or else contiguous. Unless the call is repeated, it has other values."""
        own = t.shape[axis]
        larger = dict.fromkeys(("after_longer", "after_other_size", "first_of_unequal"), 3 * own)
        size = min(2, own) if sequence == "after_shorter" else larger.get(sequence, own)
        batch = t.detach().index_select(axis, torch.arange(size, device=t.device) % own)
        batch = batch if sequence == "repeated" else 1 - batch / 2
        inner = 1 if t.stride(-1) != 1 and t.movedim(1, -1).is_contiguous() else -1
        batch = batch.movedim(inner, -1).clone(memory_format=torch.contiguous_format).movedim(-1, inner)
        return batch.detach().requires_grad_(t.requires_grad and torch.is_grad_enabled())

    def call(x: torch.Tensor, *arguments: Any, **fused: Any) -> Any:
        axis = 0
        if sequence == "after_other_size":  # only a layer or RMS norm starts with a shape
            is_of_rows = isinstance(arguments[0], tuple)
            axis = int(x.ndim - len(arguments[0]) > 1) if is_of_rows else -int(x.ndim > 2)
        other, others = other_batch(x, axis), {name: other_batch(t, axis) for name, t in fused.items()}
        dy = other.detach().clone()
        vectors = [t for t in arguments if torch.is_tensor(t) and all(t.stride())]
        leaves = [t for t in (other, *others.values(), *arguments) if torch.is_tensor(t) and t.requires_grad]

        def other_forward(*changed: Any) -> Any:
            kept = [t.detach().clone() for t in vectors]
            y = kernel(other, *(changed or arguments), **others)
            for t, values in zip(vectors, kept, strict=True):
                t.data.copy_(values)  # so that the running statistics show the judged call alone
            return y[0] if isinstance(y, tuple) else y

        def other_backward(y: Any) -> None:
            if torch.is_tensor(y) and y.requires_grad and y.shape == dy.shape and y.itemsize > 1:
                torch.autograd.grad((y * dy).sum(), leaves, allow_unused=True)

        if sequence.startswith("first_of"):
            returned = kernel(x, *arguments, **fused)
            other_backward(other_forward())
            return returned
        if sequence == "second_of_two":
            y = other_forward()
            returned = kernel(x, *arguments, **fused)
            other_backward(y)
            return returned
        if sequence == "after_other_mode" and arguments[0] is not None:
            # As training does, this leaves the layer with other running statistics than it first saw.
            running = [(t.data, t.clone()) for t in arguments[:2]]
            for t, _ in running:
                t.div_(2)
            other_forward()
            for t, values in running:
                t.copy_(values)
            other_forward(*arguments[:4], not arguments[4], *arguments[5:])
            return kernel(x, *arguments, **fused)
        updated = [(t.detach(), t.detach().clone()) for t in vectors if sequence == "updated"]
        for t, _ in updated:
            t.div_(2)
        other_backward(other_forward())
        for t, values in updated:
            t.copy_(values)  # in place, as an optimiser does
        return kernel(x, *arguments, **fused)

    return call
