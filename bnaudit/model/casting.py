"""Casting a model while some of its batch-norm layers stay in fp32."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnaudit.errors import InputError
from bnaudit.floats.formats import Format, parse_format
from bnaudit.tracing.modules import HALVES, float_tensors, unwrapped
from bnaudit.tracing.norm_layers import is_batch_norm, possible_ops
from bnaudit.wording import counted

Model = TypeVar("Model", bound=nn.Module)

STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def torch_dtype(fmt: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, fmt.long_name)
    return dtype


def keep_batchnorm_fp32(model: Model, dtype: object, layers: str | Iterable[str] | None = None) -> Model:
    """Cast `model` to `dtype` in place, but for its batch-norm layers, and return it.

    The kept layers are never rounded, so call this on the fp32 model and not after `.half()`. They take and
    return activations in `dtype`.

    layers: those to keep, or None for all. Each is a layer's name as `named_modules()` gives it, a container
        (every batch norm inside it), or a parameter or buffer, for layers that are functional calls.
    """
    target = torch_dtype(parse_format(dtype))
    inner = unwrapped(model)
    modules, tensors = _chosen(model, layers)
    kept = [*tensors, *(t for module in modules for t in float_tensors(module, recurse=False).values())]
    if any(tensor.dtype in HALVES for tensor in kept):
        warnings.warn(
            "some batch-norm layers are already in 16 bits, and widening them recovers nothing; "
            "call keep_batchnorm_fp32 on the fp32 model",
            stacklevel=2,
        )
    kept += [tensor.grad for tensor in kept if tensor.is_leaf and tensor.grad is not None]
    identities = {id(tensor) for tensor in kept}
    wide = torch.float64 if target == torch.float64 else torch.float32

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(wide if id(tensor) in identities else target)

    # What Module.to calls; recurrent layers count on it to refresh their flat weights.
    inner._apply(convert)
    for module in modules:
        hookable = type(module) not in STOCK and not isinstance(module, torch.jit.ScriptModule)
        if hookable and _narrow_output not in module._forward_hooks.values():
            module.register_forward_hook(_narrow_output)
    return model


def _narrow_output(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """Cast a kept layer's output to the format of its input.

    Hand-written arithmetic on fp32 statistics gives fp32, which the next layer would refuse.
    """
    given = inputs[0] if inputs else None
    if isinstance(given, Tensor) and isinstance(output, Tensor) and given.dtype in HALVES:
        return output.to(given.dtype) if output.dtype == torch.float32 else output
    return output


def _nothing_kept(model: nn.Module) -> str:
    words = "the model has no batch-norm layer, so all of it is cast and nothing stays in fp32"
    if not (others := [name for name, module in model.named_modules() if name and possible_ops(module)]):
        return words
    return (
        f"{words}. To keep its {counted(len(others), 'other norm')}, name them: layers=[{others[0]!r}, ...]"
    )


def _chosen(model: nn.Module, layers: str | Iterable[str] | None) -> tuple[list[nn.Module], list[Tensor]]:
    if layers is None:
        if not (found := [module for module in model.modules() if is_batch_norm(module)]):
            warnings.warn(_nothing_kept(model), stacklevel=3)
        return found, []
    roots = (model, unwrapped(model))  # a name may have the wrapper's prefix or not
    all_modules = {name: m for root in roots for name, m in root.named_modules(remove_duplicate=False)}
    all_tensors = {name: tensor for root in roots for name, tensor in float_tensors(root).items()}
    modules, tensors = [], []
    for name in [layers] if isinstance(layers, str) else layers:
        if not isinstance(name, str):
            raise InputError(f"layers are given by name, not as {type(name).__name__}")
        if name in all_tensors:
            tensors.append(all_tensors[name])
        elif name in all_modules:
            modules += _layers_in(name, all_modules[name])
        else:
            close = get_close_matches(name, [*all_modules, *all_tensors], n=1)
            raise InputError(
                f"the model has no layer {name!r}" + (f"; did you mean {close[0]}?" if close else "")
            )
    return modules, tensors


def _layers_in(name: str, module: nn.Module) -> list[nn.Module]:
    if inside := [child for child in module.modules() if is_batch_norm(child)]:
        return inside
    if possible_ops(module):
        return [module]
    raise InputError(
        f"{name!r} is a {type(module).__name__} with no batch norm in it; "
        "for a functional call, name its parameters and buffers"
    )
