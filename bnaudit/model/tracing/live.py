"""Hearing of the normalisation calls of a running program, after each has returned.

A dispatch mode, as in capture.py, would slow every operator, and change which kernels and compilers run.
So this wraps operators such as torch.batch_norm, which torch's layers call, and the classes that do not.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from operator import methodcaller
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from bnaudit.case import VECTORS
from bnaudit.model.casting import held_vectors, is_layer_of
from bnaudit.model.tracing.boundary import NoBatchNormError, at_boundary, vectors_before
from bnaudit.model.tracing.call import CapturedCall, in_rows
from bnaudit.ops import OPS
from bnaudit.outputs import GRADIENT_OF, RUNNING_STATISTICS

COMPILED = "it runs under torch.compile, a tracer or a transform, where calls cannot be seen"
_OPERATORS = {op: getattr(torch, op) for op in OPS}
_OF_CHANNELS = ("input", *VECTORS, "training", "momentum", "eps")
_ARGUMENTS = {
    op: _OF_CHANNELS if each.has_running else ("input", *each.arguments[1:]) for op, each in OPS.items()
}


@dataclass(frozen=True, eq=False)
class LiveCall:
    call: CapturedCall
    y: Tensor  # with its history, as `inputs` have theirs
    inputs: dict[str, Tensor]  # by the name of their gradient
    owned: Tensor | None = None  # a vector by which to tell whose call it is


class Listener(Protocol):
    ops: Sequence[str]

    def heard(self, live: LiveCall) -> None: ...
    def missed(self, module: nn.Module | None, reason: str) -> None: ...
    def built(self, op: str, module: nn.Module) -> None: ...
    def quietly(self) -> Any:
        """A context for all that is done on its behalf, out of which nothing is raised."""


class _Thread(threading.local):
    operator_calls = 0
    is_telling = False  # so any call is a listener's own


_listeners: list[Listener] = []
_patches, _thread, _wrapped_classes = ExitStack(), _Thread(), set[type]()


def _is_unreadable(x: Any) -> bool:
    """Whether it stands for values that it does not hold, or our own operators would be recorded."""
    return (
        not isinstance(x, Tensor)
        or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or x.is_meta
        or x.layout != torch.strided
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _tell(op: str, tell: Callable[[Listener], None]) -> None:
    _thread.is_telling = True
    try:
        for listener in [each for each in _listeners if op in each.ops]:
            with listener.quietly():
                tell(listener)
    finally:
        _thread.is_telling = False


def _by_gradient(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {gradient: tensors[name] for gradient, name in GRADIENT_OF.items() if name in tensors}


def _described(
    op: str, named: dict[str, Any], vectors: dict[str, Tensor], outputs: dict[str, Tensor]
) -> CapturedCall:
    x, eps = named["input"].detach(), named.get("eps", None if op == "rms_norm" else 1e-5)
    if OPS[op].axis == -1:
        axes = len(shape) if isinstance(shape := named["normalized_shape"], Sequence) else 1
        x, outputs = in_rows(x, axes), {"y": in_rows(outputs["y"], axes)}
    return CapturedCall(
        op=op,
        x=x,
        vectors={name: t.detach() if t.ndim == 1 else t.detach().flatten() for name, t in vectors.items()},
        groups=named.get("num_groups", 0),
        training=bool(named.get("training", named.get("use_input_stats", True))),
        momentum=float(named.get("momentum", 0.1)),
        eps=torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else float(eps),
        outputs={name: output.detach() for name, output in outputs.items()},
    )


def _through_operator(op: str, *arguments: Any, **keywords: Any) -> Any:
    _thread.operator_calls += 1
    run = partial(_OPERATORS[op], *arguments, **keywords)
    if _thread.is_telling:
        return run()
    named = dict(zip(_ARGUMENTS[op], arguments, strict=False)) | keywords
    x, vectors = named.get("input"), {n: named[n] for n in VECTORS if named.get(n) is not None}
    if any(map(_is_unreadable, (x, *vectors.values()))):
        _tell(op, lambda listener: listener.missed(None, COMPILED))
        return run()
    updated = {
        n: vectors[n]
        for n in RUNNING_STATISTICS
        if n in vectors and named.get("training", named.get("use_input_stats"))
    }
    before: dict[str, Tensor] = {}
    _tell(op, lambda _: before.update({name: vector.detach().clone() for name, vector in updated.items()}))
    y = run()

    def tell(listener: Listener) -> None:
        call = _described(op, named, vectors | before, {"y": y, **updated})
        owned = vectors.get("running_mean", vectors.get("weight"))
        listener.heard(LiveCall(call, y, _by_gradient({"x": named["input"], **vectors}), owned))

    _tell(op, tell)
    return y


@cache
def _wrapper(op: str) -> Callable[..., Any]:
    """TorchScript and torch.compile must take it for the operator that it wraps."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return _through_operator(op, *arguments, **keywords)

    wrapper: Any = wraps(_OPERATORS[op])(torch.compiler.disable(call))
    torch.jit._builtins._register_builtin(wrapper, f"aten::{op}")
    torch.compiler.allow_in_graph(wrapper)
    return wrapper  # type: ignore[no-any-return]


def _through_boundary(op: str, module: nn.Module, run: Callable[[], Any], x: Any) -> Any:
    before, calls = dict[str, Tensor](), _thread.operator_calls
    if is_readable := not _is_unreadable(x):
        _tell(op, lambda _: before.update(vectors_before(module)))
    y = run()

    def tell(listener: Listener) -> None:
        if module._forward_hooks or module._forward_pre_hooks:
            return listener.missed(module, "it has a hook, which may change what goes in or out")
        try:
            call = at_boundary(op, module, x, y, before)
        except NoBatchNormError as error:
            return listener.missed(module, str(error))
        return listener.heard(LiveCall(call, y, _by_gradient({"x": x, **held_vectors(module)})))

    if is_readable and _thread.operator_calls == calls and is_layer_of(op, module):
        _tell(op, tell)
    return y


def wrap_class_of(op: str, module: nn.Module) -> None:
    """Hear of this layer at its boundary, unless it calls the operator. No copy or pickle shows that."""
    kind: Any = type(module)
    if not _listeners or issubclass(kind, (torch.jit.ScriptModule, *_wrapped_classes)):
        return
    if kind.forward.__module__.startswith("torch.nn."):
        return
    original, is_own = kind.__call__, "__call__" in vars(kind)
    through_boundary = torch.compiler.disable(_through_boundary)

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or len(arguments) + len(keywords) != 1:
            return original(self, *arguments, **keywords)
        (x,) = (*arguments, *keywords.values())
        return through_boundary(op, self, lambda: original(self, *arguments, **keywords), x)

    kind.__call__ = call
    _wrapped_classes.add(kind)
    _patches.callback(*((setattr, kind, "__call__", original) if is_own else (delattr, kind, "__call__")))


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """A layer is being built."""
    for op in (
        ()
        if torch.compiler.is_compiling() or tensor is None
        else {op for each in _listeners for op in each.ops}
    ):
        if is_layer_of(op, module, adding=name):
            _tell(op, methodcaller("built", op, module))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _patches.callback(_wrapped_classes.clear)
        _patches.enter_context(register_module_buffer_registration_hook(_on_tensor))
        _patches.enter_context(register_module_parameter_registration_hook(_on_tensor))
    for op in listener.ops:
        _patches.callback(setattr, torch, op, getattr(torch, op))
        setattr(torch, op, _wrapper(op))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()
