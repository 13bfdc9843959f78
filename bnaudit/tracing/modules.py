"""A model's own modules and tensors, under the names that its author knows."""

from itertools import chain

import torch
from torch import Tensor, nn

from bnaudit.errors import InputError

HALVES = (torch.float16, torch.bfloat16)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module beneath torch.compile and data parallelism, whose names are those that its author knows."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = getattr(model, "module" if is_parallel else "_orig_mod", None)
    return unwrapped(inner) if isinstance(inner, nn.Module) else model


def float_tensors(module: nn.Module, *, recurse: bool = True) -> dict[str, Tensor]:
    """Parameters and buffers by name. A shared one appears under each of its names."""
    named = chain(
        module.named_parameters(recurse=recurse, remove_duplicate=False),
        module.named_buffers(recurse=recurse, remove_duplicate=False),
    )
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


ROOT = "(model)"  # shown for the module whose name is empty
