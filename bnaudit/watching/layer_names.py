"""Which layer is making a call, and in which pass of its model. Python's own stack tells both."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, nn

from bnaudit.tracing.modules import ROOT, float_tensors, unwrapped
from bnaudit.tracing.norm_layers import possible_ops

_METHODS = ("_call_impl", "forward")
_PASS = "<bnaudit pass>"  # among the locals of the outermost module's frame, so that it ends with the pass
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    kind: str
    root: "weakref.ref[nn.Module] | None"  # the model that it is part of
    number: int  # of the pass
    is_training: bool  # the pass is, though the layer may be frozen
    is_replica: bool = False  # DataParallel's copy of a layer, which goes by another name


@dataclass(frozen=True, eq=False)
class _Known:
    module: "weakref.ref[nn.Module]"
    name: str
    root: "weakref.ref[nn.Module]"


def _stack() -> tuple[list[nn.Module], FrameType | None, str]:
    """The running modules from the innermost, the outermost's frame, and the nearest line of the user's."""
    modules, outermost, line = list[nn.Module](), None, ""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name in _METHODS and isinstance(module := frame.f_locals.get("self"), nn.Module):
            modules.append(module)
            outermost = frame
        if not line and not modules and not code.co_filename.startswith(_NOT_THE_USERS):
            line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return modules, outermost, line


class Names:
    """With a `model`, only its layers have names. Without, each outermost module that runs is one.

    `on_layer` hears of each module that may be a normalisation, as it gets its name.
    """

    def __init__(self, model: nn.Module | None, on_layer: Callable[[nn.Module, str], None]) -> None:
        self._on_layer = on_layer
        self._model = None if model is None else unwrapped(model)
        self._known: dict[int, _Known] = {}
        self._roots: dict[str, weakref.ref[nn.Module]] = {}  # by the prefix of their layers' names
        self._functional: dict[str, dict[object, str]] = {}
        self._passes = count()
        if self._model is not None:
            self._learn(self._model)

    def _learn(self, root: nn.Module) -> None:
        self._known = {key: known for key, known in self._known.items() if known.module() is not None}
        prefix = next((prefix for prefix, known in self._roots.items() if known() is root), None)
        if prefix is None:
            kind = type(root).__name__
            kinds = Counter(prefix.partition(":")[0].partition("#")[0] for prefix in self._roots)
            # A model that has been freed passes its names on, as each fold of a cross-validation does.
            free = (p for p, known in self._roots.items() if known() is None and p in ("", f"{kind}:"))
            numbered = f"{kind}#{kinds[kind] + 1}" if kinds[kind] else kind
            prefix = next(free, f"{numbered}:" if self._roots else "")
            self._roots[prefix] = weakref.ref(root)
        for name, module in root.named_modules():
            self._known.setdefault(
                id(module), _Known(weakref.ref(module), prefix + (name or ROOT), self._roots[prefix])
            )
            if possible_ops(module):
                self._on_layer(module, self._known[id(module)].name)

    def _find(self, module: nn.Module) -> _Known | None:
        known = self._known.get(id(module))
        return known if known and known.module() is module else None

    def site(
        self, module: nn.Module | None, owned: Tensor | None = None, training: bool = True
    ) -> Site | None:
        """Of the call that is being made, by `module` or else by the innermost. None if it is not watched."""
        running, frame, line = _stack()
        modules = [module, *running] if module is not None else running
        if not modules:
            is_watched = self._model is None
            return Site(line, "a function", None, next(self._passes), training) if is_watched else None
        module, outermost = modules[0], unwrapped(modules[-1])
        if not self._find(module) and (self._model is None or any(map(self._find, modules))):
            self._learn(outermost if self._model is None else self._model)
        # One that the model does not list, as in a plain list or a replica, goes by the nearest that it does.
        known = next(filter(None, map(self._find, modules)), None)
        if known is None:
            return None
        name, kind = known.name, type(module).__name__
        if known.module() is not module or not possible_ops(module):
            name, kind = self._of_function(known, kind, owned)
        number = frame.f_locals.setdefault(_PASS, next(self._passes)) if frame else next(self._passes)
        is_replica = getattr(module, "_is_replica", False)
        return Site(name, kind, known.root, number, training or outermost.training, is_replica)

    def _of_function(self, known: _Known, kind: str, owned: Tensor | None) -> tuple[str, str]:
        """A call goes by the layer whose vectors it has, or else by its module and its place among those."""
        module = known.module()
        assert module is not None
        place = next((name for name, tensor in float_tensors(module).items() if tensor is owned), "")
        owner = module.get_submodule(place.rpartition(".")[0])
        if owner is not module and (found := self._find(owner)):
            return found.name, type(owner).__name__
        calls = self._functional.setdefault(known.name, {})
        key = place or (None if owned is None else owned.numel())
        return calls.setdefault(key, known.name + (f"#{len(calls) + 1}" if calls else "")), kind
