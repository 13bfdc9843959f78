"""Casting a model while some of its modules stay in fp32."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnaudit.errors import InputError
from bnaudit.floats.formats import Format, parse_format
from bnaudit.tracing.modules import HALVES, float_tensors, unwrapped
from bnaudit.tracing.nested_tensors import map_floats, tensors_in
from bnaudit.tracing.norm_layers import is_batch_norm, possible_ops
from bnaudit.wording import counted

Model = TypeVar("Model", bound=nn.Module)

REPLACE_THE_CAST = "Run this in place of the line that casts the model:"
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
    modules, tensors = _chosen(model, layers)
    kept = [*tensors, *(t for module in modules for t in float_tensors(module, recurse=False).values())]
    if any(tensor.dtype in HALVES for tensor in kept):
        warnings.warn(
            "some batch-norm layers are already in 16 bits, and widening them recovers nothing; "
            "call keep_batchnorm_fp32 on the fp32 model",
            stacklevel=2,
        )
    _cast(model, target, kept)
    if target in HALVES:
        if not all(map(is_batch_norm, modules)):
            _leave_fast_path(model)
        for module in modules:
            _keep_norm(module)
    return model


def keep_fp32(model: Model, modules: str | Iterable[str], rest: object = None) -> Model:
    """Make the named modules of `model` compute in fp32, in place, and return it.

    A norm returns the dtype that it is given. Any other module's output stays in fp32 until a module with
    16-bit weights takes it.

    modules: names as `named_modules()` gives them, patterns such as "blocks.*.mlp", or names of classes.
    rest: the dtype to cast the rest of an fp32 model to. Its norms stay in fp32.
    """
    every = _by_name(model)
    kept = {part for name in _matching(modules, every) for part in every[name].modules()}
    # It uses its out_proj's weights, and never calls it.
    kept |= {
        each for each in model.modules() if isinstance(each, nn.MultiheadAttention) and each.out_proj in kept
    }
    _leave_fast_path(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("a TorchScript module cannot be changed; call keep_fp32 before torch.jit.script")
    if rest is not None and (target := torch_dtype(parse_format(rest))) in HALVES:
        norms = {module for module in model.modules() if possible_ops(module)} - kept
        _cast(model, target, [t for module in (*kept, *norms) for t in float_tensors(module).values()])
        for module in norms:
            _keep_norm(module)
    for module in kept:
        _compute_in_fp32(module.float())
        if possible_ops(module):
            module.register_forward_hook(_narrow_output)
    if not all(map(possible_ops, kept)):
        for module in filter(_has_16_bit_weights, model.modules()):
            module.register_forward_pre_hook(_match_weights, with_kwargs=True)
    return model


def _leave_fast_path(model: nn.Module) -> None:
    """torch's fused encoder needs one dtype throughout. A hook keeps a layer out of it."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(_unchanged)


def _unchanged(module: nn.Module, args: Any) -> None:
    return None


def _has_16_bit_weights(module: nn.Module) -> bool:
    is_leaf = not list(module.children()) or isinstance(module, nn.MultiheadAttention)
    return is_leaf and any(parameter.dtype in HALVES for parameter in module.parameters())


def _cast(model: nn.Module, target: torch.dtype, kept: list[Tensor]) -> None:
    gradients = [tensor.grad for tensor in kept if tensor.is_leaf and tensor.grad is not None]
    identities = {id(tensor) for tensor in (*kept, *gradients)}
    wide = torch.float64 if target == torch.float64 else torch.float32

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(wide if id(tensor) in identities else target)

    # What Module.to calls; recurrent layers count on it to refresh their flat weights.
    unwrapped(model)._apply(convert)


def _keep_norm(module: nn.Module) -> None:
    """It returns the dtype that it is given. Only a batch norm can mix dtypes on every device."""
    if type(module) in STOCK or isinstance(module, torch.jit.ScriptModule):
        return
    if _narrow_output not in module._forward_hooks.values():
        module.register_forward_hook(_narrow_output)
        if not is_batch_norm(module):
            _compute_in_fp32(module)


def _compute_in_fp32(module: nn.Module) -> None:
    module.forward = partial(_call_in_fp32, module.forward)


def _call_in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_floats(lambda t: t.float() if t.dtype in HALVES else t, (args, kwargs))
    device = next((tensor.device.type for tensor in tensors_in((args, kwargs))), "cpu")
    with torch.autocast(device, enabled=False):
        return forward(*args, **kwargs)


def _match_weights(module: nn.Module, args: Any, kwargs: Any) -> Any:
    dtype = next(module.parameters()).dtype
    return map_floats(lambda tensor: tensor.to(dtype), (args, kwargs)) if dtype.is_floating_point else None


def _narrow_output(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """Cast a kept layer's output to the format of its input.

    Hand-written arithmetic on fp32 statistics gives fp32, which the next layer would refuse.
    """
    if type(output) is tuple:  # as from a fused add, whose sum goes with the residual
        own = (inputs[at:] or inputs for at in range(len(output)))
        return tuple(map(partial(_narrow_output, module), own, output))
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
    modules = _by_name(model)
    tensors = float_tensors(model) | float_tensors(unwrapped(model))
    names = _matching(layers, modules | tensors)
    found = [layer for name in names if name in modules for layer in _layers_in(name, modules[name])]
    return found, [tensors[name] for name in names if name in tensors]


def _by_name(model: nn.Module) -> dict[str, nn.Module]:
    roots = (model, unwrapped(model))  # a name may have the wrapper's prefix or not
    return {name: module for root in roots for name, module in root.named_modules(remove_duplicate=False)}


def _matching(given: str | Iterable[str], known: Mapping[str, object]) -> list[str]:
    names = []
    for name in [given] if isinstance(given, str) else given:
        if not isinstance(name, str):
            raise InputError(f"layers are given by name, not as {type(name).__name__}")
        alike = [key for key, each in known.items() if fnmatchcase(key, name) or type(each).__name__ == name]
        if name not in known and not alike:
            hints = [f"; did you mean {close}?" for close in get_close_matches(name, known, n=1)]
            raise InputError(f"the model has no layer {name!r}{''.join(hints)}")
        names += [name] if name in known else alike
    return names


def _layers_in(name: str, module: nn.Module) -> list[nn.Module]:
    if inside := [child for child in module.modules() if is_batch_norm(child)]:
        return inside
    if possible_ops(module):
        return [module]
    raise InputError(
        f"{name!r} is a {type(module).__name__} with no batch norm in it; "
        "use bnaudit.keep_fp32 for it, or for a functional call name its parameters and buffers"
    )
