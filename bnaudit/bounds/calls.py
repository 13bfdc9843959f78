"""One call of a kernel or its reference, with each tensor that goes in or comes out under its own name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from bnaudit.errors import InputError
from bnaudit.floats.tensors import gradients_of
from bnaudit.norms.outputs import GRADIENT_SUFFIX

Function = Callable[..., Any]
Tensors = dict[str, Tensor]
_SEED = 1_618_033  # which no test uses. With the same seed as x, dy would equal x, and a norm's dx be 0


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


def _bytes(tensor: Tensor) -> Tensor:
    """Of its whole storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def seeded_gradient(at: int, output: Tensor) -> Tensor:
    """Normal values with a small mean, as a trained network's have."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(_SEED + at), device="cpu")
    return values.add_(1 / 16).to(output.device, output.dtype)


@dataclass(frozen=True)
class Call:
    names: tuple[str, ...]  # of `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Tensors  # the values for a ModuleState
    # What reaches a differentiable output from further on, given its place among those.
    gradient: Callable[[int, Tensor], Tensor] = seeded_gradient
    # For each argument that is no leaf of autograd's graph, the leaf that gets its gradient.
    behind: Tensors = field(default_factory=dict)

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
        leaves = {}  # one that is no leaf may be updated in place, so its copy must be none either
        for key, tensor in {id(tensor): tensor for tensor in self.arguments.values()}.items():
            if tensor.grad_fn and torch.is_grad_enabled() and 0 not in tensor.stride():
                leaves[key] = tensor.new_full((), -0.0).expand(tensor.shape).requires_grad_()
                copies[key].requires_grad_(False).add_(leaves[key])
        behind = {name: leaves[id(tensor)] for name, tensor in self.arguments.items() if id(tensor) in leaves}
        return replace(self, args=args, kwargs=kwargs, state=state, behind=behind)

    def overrun_in(self, used: "Call") -> list[str]:
        """The arguments that are views, next to which a copy of this call has since been written to."""
        views = [name for name, t in self.arguments.items() if t.untyped_storage().nbytes() > t.nbytes]
        if not views:
            return []
        with torch.no_grad():
            expected, now = self.copy().arguments, used.arguments
            for name, tensor in expected.items():
                if 0 not in tensor.stride() and tensor.shape == now[name].shape:
                    tensor.copy_(now[name])
            return [name for name in views if not torch.equal(_bytes(expected[name]), _bytes(now[name]))]

    def leaves(self, state: Tensors) -> Tensors:
        """Those that get gradients. Ask before the call, since an update in place can add to them."""
        return {name: t for name, t in (self.arguments | state | self.behind).items() if t.requires_grad}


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
