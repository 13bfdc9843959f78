"""Folding each batch norm into the convolution or linear layer before it, as inference engines do."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bnaudit.cases.case import VECTORS
from bnaudit.casting.dispatch import Interceptor, named_arguments, operator_name
from bnaudit.model.layers.capture import is_forward
from bnaudit.model.running.module_tracer import ModuleTracer
from bnaudit.tracing.modules import float_tensors
from bnaudit.tracing.nested_tensors import address, tensors_in

_PRODUCERS = {"convolution": _ConvNd, "addmm": nn.Linear, "mm": nn.Linear}


@dataclass(frozen=True)
class Fold:
    producer: str  # a module
    sources: dict[str, str]  # the batch norm's tensors
    eps: float


@dataclass
class _Product:
    producer: str
    layout: tuple[torch.Size, tuple[int, ...]]
    readers: int = 0
    fold: Fold | None = None


class FoldFinder(Interceptor):
    """Finds what can be folded by following the data, since the order of modules proves nothing."""

    def __init__(self, tracer: ModuleTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._live: dict[int, _Product] = {}
        self._products: list[_Product] = []
        self._uses: Counter[str | None] = Counter()
        self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tensors_in((args, kwargs))
        result = func(*args, **(kwargs or {}))
        names = [self._tracer.name_of(tensor) for tensor in inputs]
        if not func.is_view:
            self._uses.update(names)
            self.read(inputs)
        if is_forward(func) and not self._tracer.in_other_norm:
            self._batch_norm(named_arguments(func, args, kwargs or {}))
        for fresh in {address(t) for t in tensors_in(result)} - {address(t) for t in inputs}:
            self._live.pop(fresh, None)  # the allocator has reused a dead product's memory
        module = self._tracer.module
        if isinstance(self._tracer.modules[module], _PRODUCERS.get(operator_name(func), ())) and (
            f"{module}.weight" in names
        ):
            self._products.append(_Product(module, (result.shape, result.stride())))
            self._live[address(result)] = self._products[-1]
        return result

    def read(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if product := self._live.get(address(tensor)):
                product.readers += 1

    def _batch_norm(self, arguments: dict[str, Any]) -> None:
        self.calls += 1
        x = arguments["input"]
        product = self._live.get(address(x))
        given = [role for role in VECTORS if arguments.get(role) is not None]
        sources = {role: name for role in given if (name := self._tracer.name_of(arguments[role]))}
        whole = all(arguments[role].untyped_storage().nbytes() == arguments[role].nbytes for role in given)
        if product and product.layout == (x.shape, x.stride()) and whole and not arguments.get("training"):
            product.fold = (
                Fold(product.producer, sources, arguments["eps"]) if list(sources) == given else None
            )

    def folds(self) -> list[Fold]:
        """The pairs where nothing else reads the product, and neither layer is used elsewhere."""
        return [
            fold
            for product in self._products
            if (fold := product.fold)
            and product.readers == 1
            and self._uses[f"{fold.producer}.weight"] == self._uses[fold.sources["running_mean"]] == 1
        ]


def fold_in(model: nn.Module, folds: Iterable[Fold]) -> None:
    """Change the producers' weights in place. The model is then right only under `SkipFolded`."""
    tensors = {name: tensor.detach().double() for name, tensor in float_tensors(model).items()}
    for fold in folds:
        producer: Any = model.get_submodule(fold.producer)
        vector = {role: tensors[name] for role, name in fold.sources.items()}
        scale = vector.get("weight", 1.0) / (vector["running_var"] + fold.eps).sqrt()
        old_bias = 0.0 if producer.bias is None else producer.bias.detach().double()
        bias = (old_bias - vector["running_mean"]) * scale + vector.get("bias", 0.0)
        weight = tensors[f"{fold.producer}.weight"]
        if getattr(producer, "transposed", False):  # (in, out / groups, ...)
            grouped = weight.reshape(producer.groups, -1, weight.shape[1], weight[0, 0].numel())
            scaled = grouped * scale.reshape(producer.groups, 1, -1, 1)
        else:
            scaled = weight.flatten(1) * scale[:, None]
        producer.weight.data.copy_(scaled.reshape(weight.shape))
        producer.bias = nn.Parameter(bias.to(producer.weight.dtype))


class SkipFolded(Interceptor):
    """Lets x through the folded calls. Their modules stay, since some have an activation built in."""

    def __init__(self, model: nn.Module, folds: Iterable[Fold]) -> None:
        super().__init__()
        tensors = float_tensors(model)
        self._means = {address(tensors[fold.sources["running_mean"]]) for fold in folds}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = named_arguments(func, args, kwargs or {}) if is_forward(func) else {}
        mean = arguments.get("running_mean")
        if mean is None or address(mean) not in self._means:
            return func(*args, **(kwargs or {}))
        x = arguments["input"].clone()
        saved = [x.new_empty(0) for _ in func._schema.returns[1:]]
        return (x, *saved) if saved else x
