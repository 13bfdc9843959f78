"""Hearing of the normalisation calls of a running program, after each has returned.

A dispatch mode, as in capture.py, would slow every operator, and change which kernels and compilers run.
So this wraps operators such as torch.batch_norm, which torch's layers call, and the classes that do not.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from bnaudit.cases.case import VECTORS
from bnaudit.norms.ops import BATCH_NORM, NORMS, OPS
from bnaudit.norms.outputs import GRADIENT_OF, RUNNING_STATISTICS
from bnaudit.tracing.boundary import Boundary, UnreadableLayerError, at_boundary, vectors_now
from bnaudit.tracing.call import CapturedCall, in_rows
from bnaudit.tracing.gradients import cut_off
from bnaudit.tracing.norm_layers import held_vectors, is_vector, possible_ops, role_of
from bnaudit.tracing.tensors import are_readable, autocast_for, detached, is_traced
from bnaudit.wording import joined

_OPERATORS = {op: getattr(torch, op) for op in NORMS}
_OF_CHANNELS = ("input", *VECTORS, "training", "momentum", "eps")
_ARGUMENTS = {
    op: _OF_CHANNELS if each.has_running else ("input", *each.arguments[1:]) for op, each in NORMS.items()
}


@dataclass(frozen=True, eq=False)
class LayerCall:
    """Of a module's forward, whatever its arguments and results."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(frozen=True, eq=False)
class LiveCall:
    call: CapturedCall | Boundary
    y: Tensor  # with its history, as `inputs` have theirs
    inputs: dict[str, Tensor]  # by the name of their gradient
    owned: Tensor | None = None  # a vector by which to tell whose call it is
    has_own_backward: bool = False  # it is made inside an autograd.Function, which gives the gradients
    whole: LayerCall | None = None  # where `call` is a Boundary


class Listener:
    ops: Sequence[str] = ()

    def heard(self, live: LiveCall) -> None:
        """A call of one of `ops`, or of a hand-written layer."""

    def counts_as_routine(self, x: Tensor, running_var: Tensor) -> bool:
        """Asked before a batch norm's training call. If so, it is `heard` only if it makes a NaN or inf."""
        return False

    def hidden(self, op: str, is_training: bool) -> None:
        """A call whose values cannot be read, as under torch.compile."""

    def compiling(self) -> None:
        """A hand-written layer is being compiled, so that its calls will not be heard."""

    def missed(self, module: nn.Module, reason: str, whole: LayerCall | None) -> None:
        """A hand-written layer ran, and cannot be read as a plain norm. Its inputs may not have survived."""

    def claims(self, module: nn.Module) -> bool:
        """Whether each call of this module is to be `missed`, whatever it computes."""
        return False

    def doubted(self, module: nn.Module, reason: str) -> None:
        """A layer's own code loses something, whatever its arithmetic is like."""

    def returned(self, module: nn.Module, result: Any) -> None:
        """A module that was given to `hear_results_of`."""

    def built(self, module: nn.Module, vector: Tensor) -> None:
        """A module that may become a normalisation is about to get this vector."""

    def quietly(self) -> AbstractContextManager[None]:
        """A context for all that is done on its behalf."""
        return nullcontext()


class _Thread(threading.local):
    operator_calls = differentiable_calls = 0
    last_input: tuple[torch.dtype, Tensor | None] = torch.float64, None  # its dtype, and the running mean
    is_telling = False  # so any call is a listener's own
    layer: nn.Module | None = None  # whose boundary is being read


_listeners: list[Listener] = []
_patches, _thread, _wrapped_classes, _model_classes = ExitStack(), _Thread(), set[type](), set[type]()
_models: set[int] = set()  # the ids of those whose results are wanted
os.register_at_fork(after_in_child=_listeners.clear)  # a forked worker has nobody to tell


@contextmanager
def unheard() -> Iterator[None]:
    """No listener hears of this thread's calls."""
    was_telling, _thread.is_telling = _thread.is_telling, True
    try:
        yield
    finally:
        _thread.is_telling = was_telling


def _tell(tell: Callable[[Listener], None], op: str | None = None) -> None:
    for listener in [each for each in _listeners if op is None or op in each.ops]:
        with unheard(), listener.quietly():
            tell(listener)


def _by_gradient(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {gradient: tensors[name] for gradient, name in GRADIENT_OF.items() if name in tensors}


@cache
def _default_rms_eps(dtype: torch.dtype) -> float:
    """That of x's format in older releases of torch, and that of fp32 for 16-bit data in newer ones."""
    own, wide = torch.finfo(dtype).eps, torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    y = _OPERATORS["rms_norm"](torch.full((1,), own**0.5, dtype=dtype, device="cpu"), (1,))
    return own if y < 0.9 else wide


def _described(
    op: str, named: dict[str, Any], vectors: dict[str, Tensor], outputs: dict[str, Tensor]
) -> CapturedCall:
    x, eps = named["input"].detach(), named.get("eps", None if op == "rms_norm" else 1e-5)
    if not OPS[op].has_channels:
        axes = len(shape) if isinstance(shape := named["normalized_shape"], Sequence) else 1
        x, outputs = in_rows(x, axes), {"y": in_rows(outputs["y"], axes)}
    return CapturedCall(
        op=op,
        x=x,
        vectors={name: detached(t) if t.ndim == 1 else t.detach().flatten() for name, t in vectors.items()},
        groups=named.get("num_groups", 0),
        training=bool(named.get("training", named.get("use_input_stats", True))),
        momentum=float(named.get("momentum", 0.1)),
        eps=_default_rms_eps(x.dtype) if eps is None else float(eps),
        outputs={name: detached(output) for name, output in outputs.items()},
        autocast=autocast_for(x),
    )


def _is_a_run(x: object) -> bool:
    """Whether it stands for values. Shape inference and torch.jit.trace only look at the model."""
    with torch._C.DisableTorchFunction():
        return isinstance(x, Tensor) and not x.is_meta and not torch._C._is_tracing()


def _is_routine(arguments: tuple[Any, ...]) -> bool:
    """Of a batch norm. The listener has seen tensors just like these, so they are readable."""
    if len(arguments) < len(_OF_CHANNELS) or len(_listeners) != 1 or _thread.is_telling or is_traced():
        return False
    x, _, _, _, running_var, training, *_ = arguments
    is_plain = type(x) is type(running_var) is Tensor and not (
        torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    )
    return is_plain and training and _listeners[0].counts_as_routine(x, running_var)


def _through_operator(op: str, *arguments: Any, **keywords: Any) -> Any:
    if op != BATCH_NORM or not _is_routine(arguments):
        return _in_full(op, partial(_OPERATORS[op], *arguments, **keywords), arguments, keywords)
    y = _OPERATORS[op](*arguments, **keywords)
    if not math.isfinite(arguments[4].sum().item()):
        # The statistics were finite until now, which is all that is asked of their earlier values here.
        return _in_full(op, lambda: y, arguments, keywords, earlier=torch.zeros_like)
    _thread.operator_calls, _thread.last_input = (
        _thread.operator_calls + 1,
        (arguments[0].dtype, arguments[3]),
    )
    _thread.differentiable_calls += y.requires_grad
    return y


def _in_full(
    op: str,
    run: Callable[[], Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    earlier: Callable[[Tensor], Tensor] = Tensor.clone,
) -> Any:
    named = dict(zip(_ARGUMENTS[op], arguments, strict=False)) | keywords
    if _thread.is_telling or not _is_a_run(x := named.get("input")):
        return run()
    _thread.operator_calls += 1
    vectors = {name: named[name] for name in VECTORS if named.get(name) is not None}
    _thread.last_input = named["input"].dtype, vectors.get("running_mean")
    updates = bool(named.get("training", named.get("use_input_stats")))
    if not are_readable((x, *vectors.values())):
        is_training = named.get("training", torch.is_grad_enabled())
        _tell(lambda listener: listener.hidden(op, bool(is_training)), op)
        return run()
    updated = {name: vectors[name] for name in RUNNING_STATISTICS if updates and name in vectors}
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        before = {name: earlier(detached(vector)) for name, vector in updated.items()}
    y = run()
    # An autograd.Function turns off forward-mode gradients too, which no_grad does not.
    has_own_backward = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()

    def tell(listener: Listener) -> None:
        _thread.differentiable_calls += y.requires_grad
        call = _described(op, named, vectors | before, {"y": y, **updated})
        owned = vectors.get("running_mean", vectors.get("weight"))
        inputs = _by_gradient({"x": named["input"], **vectors})
        listener.heard(LiveCall(call, y, inputs, owned, has_own_backward))

    _tell(tell, op)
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


class _Passage:
    """One call of a layer's forward. Its methods can serve as hooks, which other threads would run too."""

    def __init__(self) -> None:
        self._owner = threading.current_thread()
        self._given: list[Tensor] = []
        self._arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._vectors: dict[str, Tensor] = {}
        self._versions: list[int] = []
        self._calls, self._records_gradients = (0, 0), torch.is_grad_enabled()

    def _versions_now(self) -> list[int]:
        return [tensor._version for tensor in self._given if not tensor.is_inference()]

    def enter(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        def note(_: Listener) -> None:
            self._vectors, self._versions = vectors_now(module), self._versions_now()

        if threading.current_thread() is self._owner:
            self._given = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
            self._arguments = arguments, keywords
            self._calls = _thread.operator_calls, _thread.differentiable_calls
            if are_readable((*self._given, *held_vectors(module).values())):
                _tell(note)

    def leave(self, module: nn.Module, arguments: object, y: Any) -> None:
        if threading.current_thread() is self._owner and self._given and _is_a_run(self._given[0]):
            _tell(partial(self._report, module, y))

    def _loss(self, module: nn.Module, y: Tensor, vectors: dict[str, Tensor], calls_operator: bool) -> str:
        """What the layer loses around its arithmetic, which judging that arithmetic would not show."""
        x = self._given[0]
        if self._records_gradients and (unreached := cut_off(y, {"input": x, **vectors})):
            return f"no gradient can reach its {joined(unreached, 'or')}, as after .detach() or .data"
        if not calls_operator:
            return ""
        (dtype, running_mean), own = _thread.last_input, vectors.get("running_mean")
        if dtype.itemsize < min(x.itemsize, y.itemsize, 4):
            return f"it takes and returns {x.dtype}, and normalises in {dtype}"
        if own is None or running_mean is None or running_mean.is_set_to(own):
            return ""
        is_lost = own.equal(self._vectors["running_mean"]) and not own.equal(running_mean.to(own.dtype))
        return (
            "it updates a copy of its running statistics, and its own stay as they were"
            if is_lost and module.training
            else ""
        )

    def _report(self, module: nn.Module, y: Any, listener: Listener) -> None:
        outputs = [y] if isinstance(y, Tensor) else []
        has_own_backward = _thread.differentiable_calls == self._calls[1] and any(
            each.requires_grad for each in outputs
        )
        calls_operator, vectors = _thread.operator_calls > self._calls[0], held_vectors(module)
        is_plain = are_readable((*self._given, *outputs, *vectors.values()))
        is_claimed, whole = listener.claims(module), LayerCall(module, *self._arguments, y)
        if (
            is_plain
            and outputs
            and not is_claimed
            and (loss := self._loss(module, y, vectors, calls_operator))
        ):
            listener.doubted(module, loss)
        if calls_operator and not has_own_backward and not is_claimed:
            return  # all of it was heard at the operator
        if not is_plain:
            for op in set(possible_ops(module)) & set(listener.ops):
                listener.hidden(op, module.training)
            return
        if self._versions_now() != self._versions:
            listener.missed(module, "it overwrites its input", None)
            return
        try:
            if is_claimed:
                raise UnreadableLayerError("it has a reference")
            boundary = at_boundary(module, self._given, y, self._vectors)
        except UnreadableLayerError as error:
            listener.missed(module, str(error), whole)
        else:
            listener.heard(LiveCall(boundary, y, _by_gradient({"x": self._given[0], **vectors}), whole=whole))


def _is_wanted(module: nn.Module) -> bool:
    return bool(possible_ops(module)) or any(listener.claims(module) for listener in _listeners)


def _through_boundary(
    module: nn.Module, run: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    # A class and its base may both be wrapped.
    if _thread.is_telling or _thread.layer is module or not _is_wanted(module):
        return run(*arguments, **keywords)
    passage, outer, _thread.layer = _Passage(), _thread.layer, module
    try:
        if module._forward_hooks or module._forward_pre_hooks:  # which may change what goes in or comes out
            with (
                module.register_forward_pre_hook(passage.enter, with_kwargs=True),
                module.register_forward_hook(passage.leave, prepend=True),
            ):
                return run(*arguments, **keywords)
        passage.enter(module, arguments, keywords)
        y = run(*arguments, **keywords)
        passage.leave(module, arguments, y)
        return y
    finally:
        _thread.layer = outer


def _tell_of_compiling() -> bool:
    _tell(lambda listener: listener.compiling())
    return True


def wrap_class_of(module: nn.Module) -> None:
    """Hear of this layer at its boundary, unless it calls the operator. No copy or pickle shows that."""
    kind: Any = type(module)
    if not _listeners or issubclass(kind, (torch.jit.ScriptModule, *_wrapped_classes)):
        return
    is_stock = str(getattr(kind.forward, "__module__", "")).startswith("torch.nn.")
    is_claimed = any(listener.claims(module) for listener in _listeners)
    if is_stock and not is_claimed and not isinstance(module, nn.SyncBatchNorm):
        return
    through_boundary = torch.compiler.disable(_through_boundary)
    # So it is run while compiling, and left out of the graph.
    tell_of_compiling = torch.compiler.assume_constant_result(_tell_of_compiling)

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            tell_of_compiling()
            return unwrapped(self, *arguments, **keywords)
        return through_boundary(self, partial(unwrapped, self), arguments, keywords)

    unwrapped = _replace_call(kind, call)
    _wrapped_classes.add(kind)


def _replace_call(kind: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """Until the last listener leaves. Returns what the class did before."""
    own = vars(kind).get("__call__")

    def unwrapped(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if own:
            return own(self, *arguments, **keywords)
        return super(kind, self).__call__(*arguments, **keywords)  # which torch.fx replaces as it traces

    kind.__call__ = call
    _patches.callback(*((setattr, kind, "__call__", own) if own else (delattr, kind, "__call__")))
    return unwrapped


def _tell_of_result(module: nn.Module, result: Any) -> None:
    if not _thread.is_telling:
        _tell(lambda listener: listener.returned(module, result))


def hear_results_of(model: nn.Module) -> None:
    """From its next call on. A hook would show in the model, and turn off some of torch's fast paths."""
    _models.add(id(model))
    if not _listeners or isinstance(model, torch.jit.ScriptModule) or type(model) in _model_classes:
        return
    tell_of_result = torch.compiler.disable(_tell_of_result)

    def call(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = unwrapped(self, *arguments, **keywords)
        if not torch.compiler.is_dynamo_compiling() and id(self) in _models:
            tell_of_result(self, result)
        return result

    unwrapped = _replace_call(type(model), call)
    _model_classes.add(type(model))


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """A module is being built. Whether it is a normalisation is known only once it is whole."""

    def tell(listener: Listener) -> None:
        if tensor is not None and (possible_ops(module) or (is_vector(tensor) and role_of(name) != "bias")):
            listener.built(module, tensor)

    is_ours = torch.compiler.is_compiling() or _thread.is_telling
    if not is_ours and isinstance(tensor, Tensor) and role_of(name) in VECTORS:
        _tell(tell)


def _on_child(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """One that has no vector, such as an adaptive layer norm, is first seen as it joins a model."""
    if (
        module is not None
        and not (torch.compiler.is_compiling() or _thread.is_telling)
        and _is_wanted(module)
    ):
        wrap_class_of(module)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _patches.callback(_wrapped_classes.clear)
        _patches.callback(_model_classes.clear)
        _patches.callback(_models.clear)
        _patches.enter_context(register_module_buffer_registration_hook(_on_tensor))
        _patches.enter_context(register_module_parameter_registration_hook(_on_tensor))
        _patches.enter_context(register_module_module_registration_hook(_on_child))
    for op in listener.ops:
        _patches.callback(setattr, torch, op, getattr(torch, op))
        setattr(torch, op, _wrapper(op))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners[:] = [each for each in _listeners if each is not listener]
        if not _listeners:
            _patches.close()
