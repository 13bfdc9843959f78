"""Which layer is making a call, and in which pass of its model. Python's own stack tells both."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.tracing.intercept_calls import hear_results_of
from bnaudit.tracing.modules import ROOT, float_tensors, unwrapped
from bnaudit.tracing.nested_tensors import map_tensors, tensors_in
from bnaudit.tracing.norm_layers import possible_ops
from bnaudit.tracing.tensors import are_readable

_METHODS = ("_call_impl", "forward")
_PASS = "<bnaudit pass>"  # among the locals of the outermost module's frame, so that it ends with the pass
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass of a model."""

    number: int
    inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = (
        None  # without their history, where they are known
    )


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    kind: str
    root: "weakref.ref[nn.Module] | None"  # the model that it is part of
    during: Pass
    is_training: bool  # the pass is, though the layer may be frozen
    is_replica: bool = False  # DataParallel's copy of a layer, which goes by another name
    is_module: bool = False  # the name is that of the layer itself, and not of one that calls a function


@dataclass(frozen=True, eq=False)
class _Known:
    module: "weakref.ref[nn.Module]"
    name: str
    root: "weakref.ref[nn.Module]"


def _frames() -> list[FrameType]:
    """Those that may be a module's, from the innermost. Reading a frame's locals is slow, so none is read."""
    frames, frame = [], sys._getframe(1).f_back
    while frame:
        if frame.f_code.co_name in _METHODS:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _modules_in(frames: Iterable[FrameType]) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each with its frame's locals."""
    for names in (frame.f_locals for frame in frames):
        if isinstance(module := names.get("self"), nn.Module):
            yield module, names


def _users_line() -> str:
    frame = next(f for f, _ in walk_stack(None) if not f.f_code.co_filename.startswith(_NOT_THE_USERS))
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _inputs_of(model: nn.Module | None, frames: list[FrameType]) -> Any:
    """They are known if it was called, and not its forward."""
    for frame in reversed(frames):
        if frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is model:
            given = frame.f_locals["args"], frame.f_locals["kwargs"]
            return map_tensors(Tensor.detach, given) if are_readable(tensors_in(given)) else None
    return None


class Names:
    """With a `model`, only its layers have names. Without, each outermost module that runs is one.

    `on_layer` hears of each module as it gets its name.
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
        hear_results_of(root)
        for name, module in root.named_modules():
            self._known.setdefault(
                id(module), _Known(weakref.ref(module), prefix + (name or ROOT), self._roots[prefix])
            )
            self._on_layer(module, self._known[id(module)].name)

    def _find(self, module: nn.Module) -> _Known | None:
        known = self._known.get(id(module))
        return known if known and known.module() is module else None

    def site(
        self, module: nn.Module | None, owned: Tensor | None = None, training: bool = True
    ) -> Site | None:
        """Of the call that is being made, by `module` or else by the innermost. None if it is not watched."""
        frames, is_layer = _frames(), module is not None
        outermost, shared = next(_modules_in(reversed(frames)), (module, {}))
        if outermost is None:
            is_watched = self._model is None
            return (
                Site(_users_line(), "a function", None, Pass(next(self._passes)), training)
                if is_watched
                else None
            )
        module, outermost = next(_modules_in(frames))[0] if module is None else module, unwrapped(outermost)
        if (known := self._find(module)) is None:
            modules = [module, *(each for each, _ in _modules_in(frames))]
            if self._model is None or any(map(self._find, modules)):
                self._learn(outermost if self._model is None else self._model)
            # One that the model does not list, such as a replica, goes by the nearest that it does.
            if (known := next(filter(None, map(self._find, modules)), None)) is None:
                return None
        name, kind = known.name, type(module).__name__
        if not (is_module := known.module() is module and (is_layer or bool(possible_ops(module)))):
            name, kind = self._of_function(known, kind, owned)
        if _PASS not in shared:
            shared[_PASS] = Pass(next(self._passes), _inputs_of(known.root(), frames))
        is_replica = vars(module).get("_is_replica", False)
        return Site(
            name, kind, known.root, shared[_PASS], training or outermost.training, is_replica, is_module
        )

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
