"""One call of a kernel or its reference, with each tensor that goes in or comes out under its own name."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from bnaudit.errors import InputError
from bnaudit.floats.tensors import gradients_of
from bnaudit.norms.outputs import GRADIENT_SUFFIX

Function = Callable[..., Any]
Tensors = dict[str, Tensor]


def check_callable(**functions: object) -> None:
    for role, function in functions.items():
        if isinstance(function, type):
            example = ".apply" if issubclass(function, torch.autograd.Function) else "(...)"
            raise InputError(f"the {role} is a class; give {function.__name__}{example}")
        if not callable(function):
            raise InputError(
                f"the {role} must be a function or a module, and not a {type(function).__name__}"
            )


def named_tensors(name: str, tree: Any) -> Tensors:
    """Each under the expression that picks it, such as output[1]."""
    return {
        name + keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0] if torch.is_tensor(leaf)
    }


def argument_names(reference: Function, count: int) -> tuple[str, ...]:
    """Of so many that are passed by position."""
    try:
        parameters = inspect.signature(getattr(reference, "forward", reference)).parameters.values()
    except (TypeError, ValueError):  # a built-in function may have no signature
        return tuple(f"arg{at}" for at in range(count))
    own = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return tuple(own[at] if at < len(own) else f"arg{at}" for at in range(count))


def _state_of(function: Function) -> Tensors:
    if not isinstance(function, Module):
        return {}
    return dict(function.named_parameters()) | dict(function.named_buffers())


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")  # which torch.compile puts in


class ModuleState:
    """The parameters and buffers of the reference; or if only the kernel is a module, of that.

    A kernel's own are paired with them by name. Any that are left are paired in order, if their shapes agree.
    """

    def __init__(self, kernel: Function, reference: Function) -> None:
        owner = reference if isinstance(reference, Module) else kernel
        self._kernel = kernel
        self.tensors = {_plain(key): tensor for key, tensor in _state_of(owner).items()}
        self._slots = [(_plain(key), owner, key) for key in _state_of(owner)]
        own = {} if kernel is owner else _state_of(kernel)
        alike = (
            key
            for key, t in own.items()
            if _plain(key) in self.tensors and self.tensors[_plain(key)].shape == t.shape
        )
        self.keys = {
            _plain(key): key for key in (_state_of(owner) if kernel is owner else alike)
        }  # the kernel's
        left = [name for name in self.tensors if name not in self.keys]
        others = [key for key in own if key not in self.keys.values()]
        if [self.tensors[name].shape for name in left] == [own[key].shape for key in others]:
            self.keys |= dict(zip(left, others, strict=True))
        self.unpaired = [_plain(key) for key in own if key not in self.keys.values()]
        self._kernel_slots = self._slots
        if own:
            self._kernel_slots = [(name, kernel, key) for name, key in self.keys.items()]

    def places(self) -> Iterator[tuple[str, str, str]]:
        """Each tensor's name, whether it is in the kernel or the reference, and its key there."""
        for name, module, key in dict.fromkeys((*self._slots, *self._kernel_slots)):
            yield name, "kernel" if module is self._kernel else "reference", key

    @contextmanager
    def holding(self, values: Tensors, *, in_kernel: bool) -> Iterator[Callable[[], Tensors]]:
        """Put these values in place, and the user's own back afterwards. It yields what reads the tensors."""
        slots = [
            (name, module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2])  # type: ignore[attr-defined]
            for name, module, key in (self._kernel_slots if in_kernel else self._slots)
        ]
        tensors = [getattr(module, key) for _, module, key in slots]
        before = [(tensor.data, tensor.requires_grad) for tensor in tensors]
        try:
            for (name, _, _), tensor in zip(slots, tensors, strict=True):
                tensor.data, tensor.requires_grad = values[name].detach(), values[name].requires_grad
            yield lambda: {name: getattr(module, key) for name, module, key in slots}
        finally:
            for (_, module, key), tensor, (data, requires_grad) in zip(slots, tensors, before, strict=True):
                tensor.data, tensor.requires_grad = data, requires_grad
                setattr(module, key, tensor)


def seeded_gradient(at: int, output: Tensor) -> Tensor:
    """Normal values with a small mean, as a trained network's have."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(at), device="cpu")
    return values.add_(1 / 16).to(output.device, output.dtype)


@dataclass(frozen=True)
class Call:
    names: tuple[str, ...]  # of `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Tensors  # the values for a ModuleState
    # What reaches a differentiable output from further on, given its place among those.
    gradient: Callable[[int, Tensor], Tensor] = seeded_gradient

    def __post_init__(self) -> None:
        for name in self.state.keys() & self.arguments.keys():
            raise InputError(f"{name} is both an argument and a module's own tensor; rename the argument")

    @property
    def arguments(self) -> Tensors:
        pairs = (*zip(self.names, self.args, strict=True), *self.kwargs.items())
        return {name: tensor for pair in pairs for name, tensor in named_tensors(*pair).items()}

    @property
    def tensors(self) -> Tensors:
        return self.arguments | self.state

    def copy(self) -> "Call":
        """Strides, storage offsets and shared memory stay as they are."""
        detached = {id(tensor): tensor.detach() for tensor in self.tensors.values()}
        copies = deepcopy(detached)
        args, kwargs, state = tree_map_only(
            Tensor,
            lambda tensor: copies[id(tensor)].requires_grad_(tensor.requires_grad),
            (self.args, self.kwargs, self.state),
        )
        return replace(self, args=args, kwargs=kwargs, state=state)


def is_differentiable(output: Tensor) -> bool:
    return output.requires_grad and output.itemsize > 1


def leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose gradients a backward pass from these would give."""
    leaves, seen = [t for t in outputs if t.grad_fn is None], set()
    waiting: list[Any] = [t.grad_fn for t in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            waiting += (following for following, _ in node.next_functions)
    return leaves


def gradients(leaves: Mapping[str, Tensor], pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensors:
    """`pairs` are the outputs, each with its own gradient."""
    wanted = {name + GRADIENT_SUFFIX: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    return (
        gradients_of(wanted, *pairs)
        if wanted and pairs
        else {name: torch.zeros_like(t) for name, t in wanted.items()}
    )
