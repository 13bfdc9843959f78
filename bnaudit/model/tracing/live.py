"""Hearing of the batch-norm calls of a running program, after each has returned.

A dispatch mode, as in capture.py, would slow every operator, and change which kernels and compilers run.
So this wraps torch.batch_norm, which every layer of torch's calls, and the classes that do without it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from bnaudit.case import VECTORS
from bnaudit.model.casting import STOCK, held_vectors, is_batch_norm
from bnaudit.model.tracing.boundary import NoBatchNormError, at_boundary, vectors_before
from bnaudit.model.tracing.call import CapturedCall
from bnaudit.outputs import GRADIENT_OF, RUNNING_STATISTICS

COMPILED = "it runs under torch.compile, a tracer or a transform, where calls cannot be seen"
_OPERATOR = torch.batch_norm
_ARGUMENTS = ("input", *VECTORS, "training", "momentum", "eps")


@dataclass(frozen=True, eq=False)
class LiveCall:
    call: CapturedCall
    y: Tensor  # with its history, as `inputs` have theirs
    inputs: dict[str, Tensor]  # by the name of their gradient
    owned: Tensor | None = None  # a vector by which to tell whose call it is


class Listener(Protocol):
    def heard(self, live: LiveCall) -> None: ...
    def missed(self, module: nn.Module | None, reason: str) -> None: ...
    def built(self, module: nn.Module) -> None: ...
    def quietly(self) -> Any:
        """A context for all that is done on its behalf, out of which nothing is raised."""


class _Thread(threading.local):
    operator_calls = 0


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


def _tell(tell: Callable[[Listener], None]) -> None:
    for listener in tuple(_listeners):
        with listener.quietly():
            tell(listener)


def _by_gradient(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {gradient: tensors[name] for gradient, name in GRADIENT_OF.items() if name in tensors}


def _batch_norm(*arguments: Any, **keywords: Any) -> Any:
    _thread.operator_calls += 1
    named = dict(zip(_ARGUMENTS, arguments, strict=False)) | keywords
    x, vectors = named.get("input"), {n: named[n] for n in VECTORS if named.get(n) is not None}
    if any(map(_is_unreadable, (x, *vectors.values()))):
        _tell(lambda listener: listener.missed(None, COMPILED))
        return _OPERATOR(*arguments, **keywords)
    assert isinstance(x, Tensor)
    updated = [name for name in RUNNING_STATISTICS if name in vectors and named.get("training")]
    before: dict[str, Tensor] = {}
    _tell(lambda _: before.update({name: vectors[name].detach().clone() for name in updated}))
    y = _OPERATOR(*arguments, **keywords)

    def tell(listener: Listener) -> None:
        call = CapturedCall(
            x=x.detach(),
            vectors={name: vector.detach() for name, vector in vectors.items()} | before,
            training=bool(named["training"]),
            momentum=float(named["momentum"]),
            eps=float(named["eps"]),
            outputs={"y": y.detach(), **{name: vectors[name].detach() for name in updated}},
        )
        owned = vectors.get("running_mean", vectors.get("weight"))
        listener.heard(LiveCall(call, y, _by_gradient({"x": x, **vectors}), owned))

    _tell(tell)
    return y


@cache
def _operator() -> Callable[..., Any]:
    """The wrapper, which TorchScript and torch.compile must take for the operator that it wraps."""
    wrapper: Any = wraps(_OPERATOR)(torch.compiler.disable(_batch_norm))
    torch.jit._builtins._register_builtin(wrapper, "aten::batch_norm")
    torch.compiler.allow_in_graph(wrapper)
    return wrapper  # type: ignore[no-any-return]


def _through_boundary(module: nn.Module, run: Callable[[], Any], x: Any) -> Any:
    before, calls = dict[str, Tensor](), _thread.operator_calls
    if is_readable := not _is_unreadable(x):
        _tell(lambda _: before.update(vectors_before(module)))
    y = run()

    def tell(listener: Listener) -> None:
        try:
            call = at_boundary(module, x, y, before)
        except NoBatchNormError as error:
            return listener.missed(module, str(error))
        return listener.heard(LiveCall(call, y, _by_gradient({"x": x, **held_vectors(module)})))

    if is_readable and _thread.operator_calls == calls and before.keys() >= set(RUNNING_STATISTICS):
        _tell(tell)
    return y


def wrap_class_of(module: nn.Module) -> None:
    """Hear of this layer at its boundary, unless it calls the operator. No copy or pickle shows that."""
    kind: Any = type(module)
    if not _listeners or issubclass(kind, (torch.jit.ScriptModule, *_wrapped_classes)):
        return
    if any(kind.forward is stock.forward for stock in STOCK):
        return
    original, is_own = kind.__call__, "__call__" in vars(kind)
    through_boundary = torch.compiler.disable(_through_boundary, recursive=True)

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or len(arguments) + len(keywords) != 1:
            return original(self, *arguments, **keywords)
        (x,) = (*arguments, *keywords.values())
        return through_boundary(self, lambda: original(self, *arguments, **keywords), x)

    kind.__call__ = call
    _wrapped_classes.add(kind)
    _patches.callback(lambda: setattr(kind, "__call__", original) if is_own else delattr(kind, "__call__"))


def _on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and buffer is not None and is_batch_norm(module, adding=name):
        _tell(lambda listener: listener.built(module))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _patches.callback(setattr, torch, "batch_norm", torch.batch_norm)
        _patches.callback(_wrapped_classes.clear)
        _patches.enter_context(register_module_buffer_registration_hook(_on_buffer))
        torch.batch_norm = _operator()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()
