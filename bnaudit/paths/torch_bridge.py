"""Running a torch callable on a case, strides and all. Import this only inside a path's functions."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from bnaudit.arrays import Array
from bnaudit.case import Case, NoBackwardError, Outputs
from bnaudit.outputs import RUNNING_STATISTICS, SAVED_STATISTICS


def _storage(array: Array, offset: int) -> torch.Tensor:
    """The memory beneath an array, from `offset` elements before its first to its last. It is not copied."""
    size = array.itemsize
    length = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)) // size
    start = as_strided(array, (2,), (-offset * size,))[1:]
    return _shared(as_strided(start, (offset + length,), (size,)))


def _shared(array: Array) -> torch.Tensor:
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch(array: Array, device: str = "cpu", storage_offset: int = 0) -> torch.Tensor:
    """The array with the same strides, as far into its storage. On the CPU it shares the array's memory."""
    if device == "cpu" and not storage_offset:
        return _shared(array)
    # Tensor.to would make a tensor dense and drop its offset, so move the memory beneath it instead.
    strides = [stride // array.itemsize for stride in array.strides]
    return (
        _storage(array, storage_offset).to(device).as_strided(array.shape, strides, storage_offset).detach()
    )


def tensors_of(case: Case, device: str = "cpu") -> dict[str, torch.Tensor]:
    offsets = case.storage_offsets
    return {name: to_torch(array, device, offsets.get(name, 0)) for name, array in case.tensors().items()}


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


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
        tensors = tensors_of(case, device)
        storages = {name: _whole_storage(tensor) for name, tensor in tensors.items() if device != "cpu"}
        yield tensors
    except torch.cuda.OutOfMemoryError as error:
        raise NotImplementedError("the case does not fit in the GPU's memory") from error
    for name, storage in storages.items():
        _storage(getattr(case, name), case.storage_offsets.get(name, 0)).copy_(storage)


def clock(device: str) -> float:
    if device.startswith("cuda"):
        torch.cuda.synchronize()
    return time.perf_counter()


def _autograd_mode(case: Case) -> AbstractContextManager[object]:
    if case.autograd == "inference_mode":
        return torch.inference_mode()
    return torch.set_grad_enabled(case.dy is not None and case.autograd == "enabled")


def _unpacked(returned: Any) -> tuple[torch.Tensor, tuple[torch.Tensor | None, ...]]:
    """y and the saved statistics. Anything else is refused, or some of it would go unjudged."""
    values = returned if isinstance(returned, tuple) else (returned,)
    usable = len(values) in (1, 3) and isinstance(values[0], torch.Tensor)
    if not usable or not all(value is None or isinstance(value, torch.Tensor) for value in values):
        kinds = ", ".join(type(value).__name__ for value in values)
        what = f"a tuple of {len(values)} ({kinds})" if isinstance(returned, tuple) else kinds
        raise TypeError(
            f"the kernel returned {what}; it must return a tensor y, or (y, save_mean, save_invstd)"
        )
    return values[0], values[1:]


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
    with on_device(case, device) as tensors, _autograd_mode(case):
        leaves = {gradient: tensors[name] for gradient, name in case.wanted_gradients().items()}
        # A module's parameters require gradients even where none is being recorded.
        parameters = [tensors[n] for n in ("weight", "bias") if n in tensors and case.autograd != "enabled"]
        for leaf in (*leaves.values(), *parameters):
            leaf.requires_grad_()
        arguments = [tensors.get(name) for name in ("x", "running_mean", "running_var", "weight", "bias")]
        fused = {"z": tensors.get("z")} if case.relu else {}
        start = clock(device)
        returned = function(
            *arguments, case.training, case.momentum if momentum is None else momentum, case.eps, **fused
        )
        y, saved = _unpacked(returned)
        results: dict[str, torch.Tensor | None] = {"y": y}
        refusal = None
        if leaves and y.shape == case.x.shape and y.is_floating_point():
            try:
                results |= _gradients(y, leaves, tensors["dy"])
            except NotImplementedError as error:
                refusal = error
        seconds = clock(device) - start
        if case.training and saved:
            results |= dict(zip(SAVED_STATISTICS, saved, strict=True))
        results |= {name: tensors[name] for name in RUNNING_STATISTICS if name in tensors}
        arrays = {name: None if tensor is None else to_numpy(tensor) for name, tensor in results.items()}
    if refusal:
        raise NoBackwardError(Outputs(arrays, implementation)) from refusal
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
