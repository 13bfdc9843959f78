"""Which of a running program's tensors may be read with its subclasses and modes turned off."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def _has_values(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
        and torch._C._has_storage(tensor)
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)  # FSDP frees what is sharded
    )


def is_traced() -> bool:
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def are_readable(tensors: Iterable[object]) -> bool:
    """Whether they hold their values in plain memory, and no tracer would record our operators on them."""
    with torch._C.DisableTorchFunction():
        return not is_traced() and all(map(_has_values, tensors))


def is_readable(tensor: object) -> bool:
    return are_readable([tensor])


def readable_parts(tensor: object) -> Iterator[Tensor]:
    """The tensor itself, or those that a subclass wraps, such as the local shard of a DTensor."""
    if isinstance(tensor, Tensor) and is_readable(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from readable_parts(getattr(tensor, name))


def autocast_for(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast that is in force on its device."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def detached(tensor: Tensor) -> Tensor:
    """Quicker than `detach` where there is no history, which matters on every call of a run."""
    return tensor.detach() if tensor.requires_grad else tensor
