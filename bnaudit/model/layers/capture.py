"""Intercepting every call of some ops, beneath modules, autocast and autograd."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.cases.case import VECTORS
from bnaudit.casting.dispatch import Interceptor, named_arguments, operator_name
from bnaudit.model.running.module_tracer import ModuleTracer
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.tracing.boundary import UnreadableLayerError, at_boundary, vectors_now
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.gradients import on_backward
from bnaudit.tracing.intercept_calls import Listener, LiveCall, listening
from bnaudit.tracing.modules import ROOT, float_tensors
from bnaudit.tracing.norm_layers import held_vectors, possible_ops

_FORWARD = {
    "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit_functional", "_batch_norm_with_update", "_batch_norm_no_update",
    "batch_norm", "_batch_norm_impl_index",  # inference mode leaves these whole
}  # fmt: skip
_BACKWARD = {"native_batch_norm_backward", "batch_norm_backward"}


def is_forward(func: Any) -> bool:
    return operator_name(func) in _FORWARD


def _identity(arguments: dict[str, Any]) -> tuple[object, ...]:
    """What a backward call shares with its forward call, even if checkpointing has computed x again."""
    vectors = (arguments.get(name) for name in ("weight", "running_mean"))
    return arguments["input"].shape, *(None if vector is None else vector.data_ptr() for vector in vectors)


class Capture(Interceptor, Listener):
    """Hands each call to `judge` as soon as it is whole: at once, or when its dy arrives."""

    def __init__(
        self, tracer: ModuleTracer, judge: Callable[[CapturedCall], None], ops: Sequence[str]
    ) -> None:
        super().__init__()
        self._tracer, self._judge = tracer, judge
        self._ops, self._own_thread = ops, threading.current_thread()
        # Batch norm is met beneath autograd, where TorchScript's calls show too. Other ops are heard of.
        self.ops: Sequence[str] = [op for op in ops if op != BATCH_NORM]
        self._counts: Counter[str] = Counter()
        self._waiting: list[tuple[tuple[object, ...], CapturedCall]] = []
        self._failure: BaseException | None = None
        # This thread is beneath autograd while it intercepts, and the paths need autograd. Another is not.
        self._thread = ThreadPoolExecutor(1)
        self.names: list[str] = []  # of the calls, in order
        self.modules: set[str] = set()  # those that made a call, or lent it their tensors
        self.unclear: dict[str, str] = {}  # why a module with a batch norm's tensors is not judged as one
        self._entered: dict[str, tuple[int, dict[str, Tensor]]] = {}

    def _may_be_one(self, module: nn.Module) -> bool:
        return not set(self._ops).isdisjoint(possible_ops(module))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Wrap the forward pass and any backward pass."""
        with self._thread, ExitStack() as hooks, listening(self):
            for name, module in self._tracer.modules.items():
                if self._may_be_one(module) and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    hooks.enter_context(
                        module.register_forward_hook(partial(self._leave, name), prepend=True)
                    )
            try:
                with self:
                    yield
            finally:
                if self._failure:  # it is ours, whatever the model made of it on the way up
                    raise self._failure
            while self._waiting:  # no gradient came
                self._hand_over(self._waiting.pop(0)[1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recomputing = torch._C._current_graph_task_id() != -1
        if operator_name(func) in _BACKWARD:
            self._backward(named_arguments(func, args, kwargs))
        if BATCH_NORM not in self._ops or not is_forward(func) or self._tracer.in_other_norm or recomputing:
            return func(*args, **kwargs)
        arguments = named_arguments(func, args, kwargs)
        call = self._describe(arguments, operator_name(func))
        self.names.append(call.name)
        result = func(*args, **kwargs)  # first, so that torch's own complaints about the arguments are heard
        if torch.is_grad_enabled() and any(
            t.requires_grad for t in arguments.values() if isinstance(t, Tensor)
        ):
            self._waiting.append((_identity(arguments), call))
        else:
            self._hand_over(call)
        return result

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self._entered[name] = len(self.names), vectors_now(module)

    def _leave(self, name: str, module: nn.Module, inputs: Any, y: Any) -> None:
        """A layer that called no operator is judged at its boundary."""
        calls, vectors = self._entered.pop(name)
        if len(self.names) > calls or torch._C._current_graph_task_id() != -1:
            return
        try:
            given = [each for each in inputs if isinstance(each, Tensor)]
            boundary = at_boundary(module, given, y, vectors)
            call = boundary.as_call(self._thread.submit(boundary.formula, self._ops).result())
        except UnreadableLayerError as error:
            self.unclear[name] = str(error)
            return
        if call.op in self._ops:
            self._await_dy(self._named(replace(call, outputs={}), held_vectors(module)), y)
        else:
            self._tracer.other_norms[name] = OPS[call.op].title

    def heard(self, live: LiveCall) -> None:
        call, is_own = live.call, threading.current_thread() is self._own_thread
        if isinstance(call, CapturedCall) and is_own and torch._C._current_graph_task_id() == -1:
            updated = {name: tensor for name, tensor in call.outputs.items() if name != "y"}
            self._await_dy(self._named(replace(call, outputs={}), call.vectors | updated), live.y)

    def _await_dy(self, call: CapturedCall, y: Tensor) -> None:
        self.names.append(call.name)
        entry = (call,), call
        self._waiting.append(entry)

        def arrived(dy: Tensor, _: object) -> None:
            self._waiting.remove(entry)
            self._hand_over(replace(call, dy=call.like_x(dy)))

        if y.requires_grad:
            on_backward(y, {}, arrived)
        else:
            self._hand_over(self._waiting.pop()[1])

    def _backward(self, arguments: dict[str, Any]) -> None:
        x, identity = arguments["input"], _identity(arguments)
        same_x = [i for i, (_, call) in enumerate(self._waiting) if call.x.is_set_to(x)]
        same_layer = [i for i, (waiting, _) in enumerate(self._waiting) if waiting == identity]
        if matches := [i for i in same_x if i in same_layer] or same_layer:
            self._hand_over(replace(self._waiting.pop(matches[-1])[1], dy=arguments["grad_out"].detach()))

    def _hand_over(self, call: CapturedCall) -> None:
        try:
            self._thread.submit(self._judge, call).result()
        except BaseException as error:
            self._failure = error
            raise

    def _describe(self, arguments: dict[str, Any], operator: str) -> CapturedCall:
        vectors = {name: arguments[name] for name in VECTORS if arguments.get(name) is not None}
        call = CapturedCall(
            x=arguments["input"].detach(),
            vectors={name: vector.detach().clone() for name, vector in vectors.items()},
            training=bool(arguments.get("training", operator == "_batch_norm_with_update")),
            momentum=float(arguments["momentum"]),
            eps=float(arguments["eps"]),
        )
        return self._named(call, vectors)

    def _named(self, call: CapturedCall, vectors: dict[str, Tensor]) -> CapturedCall:
        tracer = self._tracer
        sources = {role: name for role, vector in vectors.items() if (name := tracer.name_of(vector))}
        owners = [name.rpartition(".")[0] for name in sources.values()]
        module = owners[-1] if owners and owners[-1] in tracer.modules else tracer.module
        self.modules |= {module, *owners, *([] if call.boundary is not None else [tracer.module])}
        self._counts[module] += 1
        return replace(
            call,
            name=(module or ROOT) + (f"#{self._counts[module]}" if self._counts[module] > 1 else ""),
            kind=tracer.kind_of(module),
            keep=self._keep(module, sources, derived=len(sources) < len(vectors)),
            sources=sources,
        )

    def _keep(self, name: str, sources: dict[str, str], derived: bool) -> tuple[str, ...]:
        module, prefix = self._tracer.modules[name], f"{name}." if name else ""
        own = [prefix + key for key in float_tensors(module, recurse=False)]
        # A vector that is computed on the way is fp32 only if what it is computed from is.
        tensors = list(dict.fromkeys([*sources.values(), *(own if derived else ())]))
        if name and tensors and self._may_be_one(module) and set(tensors) >= set(own):
            return (name, *(tensor for tensor in tensors if tensor not in own))
        return tuple(tensors)
