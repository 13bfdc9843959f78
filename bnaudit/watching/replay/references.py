"""What a layer that is no plain norm is held to: the user's function, a usual fusion, or its own code."""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.errors import InputError
from bnaudit.norms.ops import OPS
from bnaudit.paths.user.declaration import taken_apart
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.tracing.boundary import USUAL_EPS
from bnaudit.tracing.nested_tensors import floats_in, map_floats
from bnaudit.tracing.norm_layers import eps_name, vector_names
from bnaudit.watching.records import Unseen

Function = Callable[..., Any]
NO_FORMULA = (
    "It fits no formula that bnaudit knows, so only its rounding errors were judged. Write what its forward "
    "should do as a function in plain PyTorch, and pass --reference {kind}=FILE.py:NAME"
)
_GATES = ("F.silu({})", "torch.sigmoid({})", "F.gelu({})", "F.gelu({}, approximate='tanh')", "{}")


@dataclass(frozen=True)
class Reference:
    title: str
    function: Function | None = None  # of the layer and its arguments
    op: str = ""
    source: str = ""  # of a `forward` that computes it, and rounds only once

    @property
    def is_own_code(self) -> bool:
        return self.function is None


def _as_method(function: Function) -> Function:
    """A module gets the layer's tensors, by name."""
    if not isinstance(function, nn.Module):
        return function

    def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
        return torch.func.functional_call(function, tensors, args, kwargs, strict=True)

    return call


class References:
    """Those that the user gives, by a class or its name, or declares on the class with `bnaudit.kernel`."""

    def __init__(self, given: Mapping[type | str, Function] | None) -> None:
        if not isinstance(given or {}, Mapping) or not all(map(callable, (given or {}).values())):
            raise InputError("reference must map each class of layer, or its name, to a function")
        self._given = {getattr(kind, "__name__", str(kind)): each for kind, each in (given or {}).items()}

    def given_for(self, module: nn.Module) -> Reference | None:
        function = self._given.get(type(module).__name__) or taken_apart(type(module))[1].reference
        return Reference("your reference", _as_method(function)) if function else None

    def unused(self, kinds: Iterable[str]) -> list[Unseen]:
        why = "a reference was given for it, but no call of a layer of that class was judged"
        return [Unseen(kind, kind, why, ran=True) for kind in sorted(self._given.keys() - set(kinds))]


def ordinary_values(like: Tensor, seed: int = 0) -> Tensor:
    """On which a layer's formula shows: well within any format, with a mean and a scale along each axis."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed), device="cpu")
    values = draw(like.shape)
    for axis in range(like.ndim):
        along = like.shape[axis], *[1] * (like.ndim - axis - 1)
        values = values * (draw(along).tanh() / 2).exp() + draw(along) / 2
    return torch.empty_like(like).copy_(values + 0.5)


def _fusions(others: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """A title, what is normalised, and what becomes of the result y. r() and narrow() may round."""
    if len(others) == 1:
        (other,) = others
        for gate in (f"r({each.format(f'narrow({other})')})" for each in _GATES):
            yield "a gate after it", "wide", f"y * {gate}"
            yield "a gate before it", f"r(wide * {gate})", "y"
        yield "an add before it", f"r(wide + {other})", "y"
        yield "an add after it", "wide", f"y + {other}"
    for scale, shift in (others, others[::-1]) if len(others) == 2 else ():
        yield from (
            ("a scale and shift", "wide", f"r(y * {each}) + {shift}") for each in (f"r(1 + {scale})", scale)
        )


def _candidates(
    layer: nn.Module, tensors: Mapping[str, Tensor], outputs: Sequence[Tensor]
) -> Iterator[tuple[str, str, str]]:
    """A title, an op, and the source of a forward."""
    (first, x), *rest = tensors.items()
    names, epsilons = vector_names(layer), [f"self.{eps_name(layer)}"] if eps_name(layer) else USUAL_EPS
    others = [f"{name}.float(){'[:, None]' if 1 < t.ndim == x.ndim - 1 else ''}" for name, t in rest]
    weight = f"self.{names['weight']}.float()" if "weight" in names else ""
    bias = f" + self.{names['bias']}.float()" if "bias" in names else ""
    size = getattr(layer, "group_size", None) and "self.group_size"
    rows = f"given.unflatten(-1, (-1, {size}))" if size else "given"
    ends = [f".to({first}.dtype)" if y.dtype == x.dtype else f".to({y.dtype})" for y in outputs]
    scales = (f" * {weight}", f" * r(1 + {weight})") if weight else ("",)
    for (title, given, after), op, scale, eps in product(
        _fusions(others), ("rms_norm", "layer_norm"), scales, epsilons
    ):
        norm = f"F.{op}({rows}, [{size or 'given.shape[-1]'}], eps={eps}){'.flatten(-2)' if size else ''}"
        returned = ", ".join(
            f"{value}{end}" for value, end in zip((f"({after})", "given"), ends, strict=False)
        )
        lines = (
            f"wide = {first}.float()",
            f"given = {given}",
            f"y = r(r(r({norm}){scale}){bias})",
            f"return {returned}",
        )
        yield title, op, "".join(f"\n    {line}" for line in lines)


def _without_roundings(source: str) -> str:
    class Unwrap(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            self.generic_visit(node)
            return (
                node.args[0] if isinstance(node.func, ast.Name) and node.func.id in ("r", "narrow") else node
            )

    return ast.unparse(Unwrap().visit(ast.parse(source))).replace("F.", "torch.nn.functional.")


@torch.no_grad()
def fitted(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reference:
    """The usual fusion of a layer or RMS norm that is nearest to the layer, on arguments like these."""
    seeds = count()
    args, kwargs = map_floats(lambda tensor: ordinary_values(tensor, next(seeds)), (args, kwargs))
    result = layer(*deepcopy(args), **deepcopy(kwargs))
    given = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
    tensors, outputs = {name: t for name, t in given.items() if isinstance(t, Tensor)}, floats_in(result)
    low = min((t.dtype for t in floats_in((args, kwargs, outputs))), key=lambda dtype: dtype.itemsize)
    best, least = Reference("its own code in float64"), BROKEN_ABOVE
    for title, op, body in _candidates(layer, tensors, outputs) if tensors else ():
        source = f"def forward(self, {', '.join(given)}):{body}"
        names: dict[str, Any] = {
            "torch": torch,
            "F": nn.functional,
            "r": lambda t: t.to(low).float(),
            "narrow": lambda t: t.to(low),
        }
        exec(source, names)
        with suppress(RuntimeError, ValueError):  # the shapes do not suit it
            pairs = zip(floats_in(names["forward"](layer, *args, **kwargs)), outputs, strict=True)
            distance = max(float((a.double() - b.double()).norm() / a.double().norm()) for a, b in pairs)
            if distance < least:
                least, words = distance, f"{OPS[op].with_article} with {title}"
                best = Reference(words, names["forward"], op, _without_roundings(source))
    return best
