"""Tensors inside the tuples, lists, mappings and dataclasses that models and operators pass around."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def address(tensor: Tensor) -> int:
    """The address of the memory beneath a tensor, which its views share."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return (
        [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def floats_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def map_floats(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value)
