"""What ran without being judged. A watch passes only if nothing did."""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bnaudit.norms.ops import OPS
from bnaudit.tracing.intercept_calls import wrap_class_of
from bnaudit.tracing.norm_layers import class_name, held_vectors, possible_ops
from bnaudit.watching.layer import LayerWatch
from bnaudit.watching.records import Unseen
from bnaudit.wording import counted

MOST_LAYERS = 4096
_MOST_MODULES = 4 * MOST_LAYERS  # of any op
_HIDDEN = "under torch.compile, a transform or a tensor subclass, where calls cannot be seen"
_NEVER = "no call of it was seen: it never ran, or only in TorchScript, compiled code or another process"
_TRAINED = "trained where the gradients cannot be seen, as under torch.compile or TorchScript"


@dataclass(eq=False)
class _Layer:
    module: "weakref.ref[nn.Module]"
    kind: str
    is_scripted: bool
    name: str = ""  # once a model that holds it has run
    has_trained: bool = False  # a gradient reached one of its parameters, by whatever route
    other_op: str = ""  # which it turned out to compute, and which is not watched
    missed: str = ""  # why a call of it could not be read
    _ops: tuple[str, ...] = ()

    def possible_ops(self) -> tuple[str, ...]:
        """As last seen, since it is first seen half built, and may be freed before the end."""
        if (module := self.module()) is not None:
            self._ops = possible_ops(module)
        return self._ops

    def note_gradient(self, parameter: Tensor) -> None:
        if not self.has_trained:
            self.has_trained = bool(self.possible_ops())


class Coverage:
    def __init__(self, ops: Sequence[str]) -> None:
        self._ops = set(ops)
        self._layers: list[_Layer] = []
        self._by_module: dict[nn.Module, _Layer] = WeakIdKeyDictionary()  # type: ignore[assignment]
        self._hooked: dict[Tensor, bool] = WeakIdKeyDictionary()  # type: ignore[assignment]
        self._hooks = ExitStack()
        self.hidden: set[tuple[str, bool]] = set()  # the op of each such call, and whether in training
        self.has_compiled = self.has_replicas = self.has_too_many = False
        self.calls_outside = 0

    def _layer(self, module: nn.Module) -> _Layer:
        if module not in self._by_module:
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            self._by_module[module] = _Layer(weakref.ref(module), class_name(module), is_scripted)
            if len(self._layers) < _MOST_MODULES:
                self._layers.append(self._by_module[module])
        return self._by_module[module]

    def follow(self, module: nn.Module, *, name: str = "", vector: Tensor | None = None) -> None:
        """Take note of a module that may be a normalisation, and of a vector that it is about to get."""
        wrap_class_of(module)
        layer = self._layer(module)
        layer.name = name or layer.name
        if (ops := layer.possible_ops()) and self._ops.isdisjoint(ops):
            return
        for tensor in (*held_vectors(module).values(), vector):
            if tensor is None or nn.parameter.is_lazy(tensor) or tensor in self._hooked:
                continue
            if tensor.is_leaf and tensor.requires_grad and len(self._layers) < _MOST_MODULES:
                self._hooked[tensor] = True
                self._hooks.callback(tensor.register_post_accumulate_grad_hook(layer.note_gradient).remove)

    def follow_existing(self, is_claimed: Callable[[nn.Module], bool]) -> None:
        """Hand-written layers that were built before the watch, whose first calls would go unheard."""
        for each in gc.get_objects():
            if (
                issubclass(type(each), nn.Module)
                and "_buffers" in vars(each)
                and (possible_ops(each) or is_claimed(each))
            ):
                wrap_class_of(each)

    def note_missed(self, module: nn.Module, reason: str) -> None:
        self._layer(module).missed = reason

    def note_other_op(self, module: nn.Module, op: str) -> None:
        self._layer(module).other_op = op

    def computes_other_op(self, module: nn.Module) -> bool:
        return bool(self._layer(module).other_op)

    def close(self) -> None:
        self._hooks.close()

    def _of_named(self, layer: _Layer, watched: LayerWatch | None) -> Unseen | None:
        if layer.other_op:
            reason = f"it computes {OPS[layer.other_op].title}, which --op does not name"
            return Unseen(layer.name, layer.kind, reason, ran=False)
        if layer.missed:
            return Unseen(layer.name, layer.kind, layer.missed, ran=True)
        if layer.has_trained and not (self.has_replicas or (watched and watched.has_heard_gradients)):
            return Unseen(layer.name, layer.kind, f"it {_TRAINED}", ran=True)
        if watched:
            return None
        if layer.is_scripted:
            return Unseen(
                layer.name, layer.kind, "it is in TorchScript, where calls cannot be seen", ran=True
            )
        if self.hidden or self.has_compiled:
            return Unseen(layer.name, layer.kind, f"it may have run {_HIDDEN}", ran=True)
        return Unseen(layer.name, layer.kind, _NEVER, ran=False)

    def unseen(self, watched: Mapping[str, LayerWatch]) -> list[Unseen]:
        expected = [layer for layer in self._layers if not self._ops.isdisjoint(layer.possible_ops())]
        named = (self._of_named(layer, watched.get(layer.name)) for layer in expected if layer.name)
        found = list({each.name: each for each in named if each}.values())
        if others := [layer for layer in expected if not layer.name]:
            built = f"the script built {counted(len(others), 'more layer')}"
            if any(layer.has_trained for layer in others) and not self.has_replicas:
                found.append(Unseen("(other layers)", "", f"{built}, which {_TRAINED}", ran=True))
            elif self.hidden or self.has_compiled:
                found.append(Unseen("(other layers)", "", f"{built}, which may have run {_HIDDEN}", ran=True))
            else:
                reason = f"{built}, which never ran, or only in TorchScript"
                found.append(Unseen("(other layers)", "", reason, ran=False))
        if self.hidden:
            judged = {(layer.op, False) for layer in watched.values()}
            judged |= {(layer.op, True) for layer in watched.values() if "train" in layer.shapes}
            found.append(Unseen("(compiled code)", "", f"it ran {_HIDDEN}", ran=not self.hidden <= judged))
        if self.has_too_many:
            found.append(Unseen("(further layers)", "", f"a run may have {MOST_LAYERS:,} layers", ran=True))
        if self.calls_outside:
            reason = f"{counted(self.calls_outside, 'call')} came from outside the watched model"
            found.append(Unseen("(other models)", "", reason, ran=False))
        return found
