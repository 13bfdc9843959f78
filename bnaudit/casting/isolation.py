"""Working on a user's model without touching it, or the state of their process."""

import copy
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnaudit.casting.dispatch import Interceptor
from bnaudit.errors import InputError
from bnaudit.system.machine import keeping_subnormals
from bnaudit.tracing.nested_tensors import address, tensors_in
from bnaudit.wording import one_line

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def _is_arithmetic(hook: object) -> bool:
    """Whether it is part of what the module computes, as that of weight_norm is."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.nn.", "bnaudit.casting."))


def private_copy(
    model: nn.Module, dtype: torch.dtype | None = torch.float32, *, has_users_hooks: bool = True
) -> nn.Module:
    """A copy on the CPU with its floating-point parameters and buffers in any `dtype`, and no gradients."""
    memo: dict[int, Any] = {}
    for module in () if has_users_hooks else model.modules():
        for hooks in (getattr(module, name) for name in _HOOKS):
            memo[id(hooks)] = OrderedDict((key, hook) for key, hook in hooks.items() if _is_arithmetic(hook))
    for tensor in chain(model.parameters(), model.buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError("the model has parameters with no values yet; load its weights or run it once")
        values = tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None, copy=True)
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    for module in model.modules():
        for value in vars(module).values():
            # deepcopy refuses tensors with a history, such as weight_norm leaves behind.
            if isinstance(value, Tensor) and (not value.is_leaf or not value.is_cpu):
                memo.setdefault(id(value), value.detach().to("cpu", copy=True))
    try:
        if isinstance(model, torch.jit.ScriptModule):  # copies itself, and ignores the memo
            with torch.no_grad():  # or the copy's gradients would flow into the original
                twin = copy.deepcopy(model).to("cpu", dtype)
            for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
                ours.requires_grad_(theirs.requires_grad)
            return twin
        return copy.deepcopy(model, memo).to(dtype=dtype)
    except Exception as error:
        raise InputError(
            f"the audit runs on a copy of the model, and deepcopy raised {one_line(error)}"
        ) from error


class OriginalGuard(Interceptor):
    """Stops a copy before it touches the original's tensors, as it would by way of a closure or a global."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._addresses = set(map(address, chain(original.parameters(), original.buffers()))) - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(address(tensor) in self._addresses for tensor in tensors_in((args, kwargs))):
            raise InputError(
                "a copy of the model still uses the original's tensors, through a closure or a global, "
                "so an audit would change the original; reach the layers through `self`"
            )
        return func(*args, **(kwargs or {}))


class _NoCollectives(Interceptor):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise InputError("it needs the other ranks")
        return func(*args, **(kwargs or {}))


def without_collectives() -> AbstractContextManager[object]:
    """Stops a copy before it waits for other ranks, which run no such copy."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _NoCollectives() if is_distributed else nullcontext()


def set_mode(model: nn.Module, mode: str) -> nn.Module:
    """Put a copy in `mode`. One that is training already keeps any layers that its owner froze."""
    with suppress(NotImplementedError):  # an exported graph has its mode built in
        if mode == "eval" or not model.training:
            model.train(mode == "train")
    if mode == "train" and not any(parameter.requires_grad for parameter in model.parameters()):
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return model


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that a model might draw from, and put them back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def _setting(get: Callable[[], Any], put: Callable[[Any], object], value: object) -> Iterator[None]:
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def default_dtype(dtype: torch.dtype) -> AbstractContextManager[None]:
    return _setting(torch.get_default_dtype, torch.set_default_dtype, dtype)


@contextmanager
def own_settings(seed: int, threads: int) -> Iterator[None]:
    """Step out of the caller's autocast, inference mode and other settings, and back in afterwards."""
    attention = torch.backends.mha  # its fast path ignores the CPU's autocast, which would then look perfect
    with (
        _setting(torch.get_num_threads, torch.set_num_threads, threads),
        _setting(attention.get_fastpath_enabled, attention.set_fastpath_enabled, False),
        default_dtype(torch.float32),
        seeded(seed),
        keeping_subnormals(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
    ):
        yield
