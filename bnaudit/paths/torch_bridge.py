"""Running a torch callable on a case, strides and all. Import this only inside a path's functions."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bnaudit.arrays import Array
from bnaudit.case import Case, Outputs
from bnaudit.outputs import GRADIENT_OF, RUNNING_STATISTICS, SAVED_STATISTICS


def to_torch(array: Array, device: str = "cpu") -> torch.Tensor:
    """The array with the same strides. On the CPU it shares the array's memory."""
    if array.dtype == np.uint16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if device == "cpu":
        return tensor
    # Tensor.to would make sliced and expanded tensors dense, so move the memory beneath them instead.
    return _span(tensor).to(device).as_strided(tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> torch.Tensor:
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,))


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).cpu().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    # uint16 would be mistaken for bfloat16 bits.
    return (tensor.int() if tensor.dtype == torch.uint16 else tensor).numpy()


@contextmanager
def on_device(case: Case, device: str) -> Iterator[dict[str, torch.Tensor]]:
    """The case's tensors by name. Changes made on a GPU are copied back, for the executor to see."""
    try:
        tensors = {name: to_torch(array, device) for name, array in case.tensors().items()}
        spans = {name: _span(tensor) for name, tensor in tensors.items()}
        yield tensors
    except torch.cuda.OutOfMemoryError as error:
        raise NotImplementedError("the case does not fit in the GPU's memory") from error
    if device != "cpu":
        for name, array in case.tensors().items():
            _span(to_torch(array)).copy_(spans[name])


def clock(device: str) -> float:
    if device.startswith("cuda"):
        torch.cuda.synchronize()
    return time.perf_counter()


def run_callable(
    function: Callable[..., Any],
    case: Case,
    *,
    device: str = "cpu",
    momentum: float | None = None,
    implementation: str = "",
) -> Outputs:
    """Call `function` as torch.nn.functional.batch_norm would be called, and differentiate it with autograd.

    It returns y, or (y, save_mean, save_invstd).
    """
    with on_device(case, device) as tensors, torch.set_grad_enabled(case.dy is not None):
        leaves = {
            g: tensors[name] for g, name in GRADIENT_OF.items() if name in tensors and case.dy is not None
        }
        for leaf in leaves.values():
            leaf.requires_grad_()
        arguments = [tensors.get(name) for name in ("x", "running_mean", "running_var", "weight", "bias")]
        fused = {"z": tensors.get("z")} if case.relu else {}
        start = clock(device)
        returned = function(
            *arguments, case.training, case.momentum if momentum is None else momentum, case.eps, **fused
        )
        y, *saved = returned if isinstance(returned, tuple) else (returned,)
        if not isinstance(y, torch.Tensor):
            raise TypeError(f"the kernel returned {type(y).__name__}, not a tensor")
        results: dict[str, torch.Tensor | None] = {"y": y}
        if leaves and y.shape == case.x.shape and y.is_floating_point():
            results |= _gradients(y, leaves, tensors["dy"])
        seconds = clock(device) - start
        if case.training and len(saved) == 2:
            results |= dict(zip(SAVED_STATISTICS, saved, strict=True))
        results |= {name: tensors[name] for name in RUNNING_STATISTICS if name in tensors}
        arrays = {name: None if tensor is None else to_numpy(tensor) for name, tensor in results.items()}
    return Outputs(arrays, implementation, seconds)


class _Loss(torch.autograd.Function):
    """A scalar whose gradient is dy, strides and all. Handing dy to autograd itself would import SymPy."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.dy, None


def _gradients(
    y: torch.Tensor, leaves: dict[str, torch.Tensor], dy: torch.Tensor
) -> dict[str, torch.Tensor | None]:
    if not y.requires_grad:
        raise RuntimeError(
            "the kernel's output has no gradient; if it has no backward pass, "
            "declare that with @bnaudit.kernel(forward_only=True)"
        )
    gradients = torch.autograd.grad(_Loss.apply(y, dy), list(leaves.values()), allow_unused=True)  # type: ignore[no-untyped-call]
    # To autograd, no gradient means zero, which is the right answer at times: for x when n is 1, say.
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }
