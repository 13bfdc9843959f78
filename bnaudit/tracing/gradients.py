"""The gradients that pass through one call, read off autograd's graph, which stays as it is."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from bnaudit.tracing.tensors import detached

Arrived = Callable[[Tensor, dict[str, Tensor]], None]
_OF_THE_OPERATOR = ("dx", "dweight", "dbias")
_MOST_NODES = 256  # of one layer; a longer walk has left it, by way of some other input


def _exits(first: Any, inputs: Mapping[str, Tensor]) -> dict[Any, list[tuple[int, str]]] | None:
    """The nodes beneath `first` that hand a gradient to an input, each with the slots and their names.

    None if the walk left the layer.
    """
    if not inputs:
        return {}
    edges = {tuple(get_gradient_edge(t))[:2]: name for name, t in inputs.items() if t.requires_grad}
    exits: dict[Any, list[tuple[int, str]]] = {}
    seen, ahead = {first}, [first]
    while ahead:
        node = ahead.pop()
        for slot, edge in enumerate(node.next_functions):
            if edge in edges:
                exits.setdefault(node, []).append((slot, edges[edge]))
            elif edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                ahead.append(edge[0])
        if len(seen) > _MOST_NODES:
            return None
    return exits


def cut_off(y: Tensor, inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the inputs that require a gradient, and that none from y can reach."""
    wanting = {name: t for name, t in inputs.items() if t.requires_grad and t is not y}
    with torch.enable_grad():  # to find a leaf's node
        exits = {} if y.grad_fn is None else _exits(y.grad_fn, wanting)
    if exits is None:
        return []
    reached = {name for slots in exits.values() for _, name in slots}
    return [name for name in wanting if name not in reached]


class _Collector:
    """It holds no node, which would make a cycle that Python cannot free."""

    def __init__(self, owed: Counter[str], arrived: Arrived, copies: bool) -> None:
        self._owed, self._arrived, self._copies = owed, arrived, copies
        self._dy: Tensor | None = None
        self._sums: dict[str, Tensor] = {}
        self._is_done = False
        self._pass: int | None = None

    def _kept(self, gradient: Tensor) -> Tensor:
        return gradient.detach().clone() if self._copies else gradient.detach()

    def hear_dy(self, slot: int, received: Any) -> None:
        if self._pass is None and received[slot] is not None:
            self._dy = self._kept(received[slot])

    def hear(self, slots: list[tuple[int, str]], sent: Any, received: Any) -> None:
        if self._pass is None:
            self._pass = torch._C._current_graph_task_id()
            if len(self._owed) and self._owed.total() > len(slots):  # this pass may not want them all
                torch.autograd.Variable._execution_engine.queue_callback(self._hand_over)
        # In a later pass, as for a gradient penalty, more than dy flows through these nodes.
        if self._is_done or self._pass != torch._C._current_graph_task_id():
            return
        for slot, name in slots:
            self._owed[name] -= 1
            if sent[slot] is not None:
                part = self._kept(sent[slot])
                self._sums[name] = self._sums[name] + part if name in self._sums else part
        if self._owed.total() <= 0:
            self._hand_over()

    def _hand_over(self) -> None:
        dy, whole = self._dy, {name: each for name, each in self._sums.items() if not self._owed[name]}
        self._is_done, self._dy, self._sums = True, None, {}
        if dy is not None:
            self._arrived(dy, whole)


def _from_the_operator(waiting: list[Arrived], sent: Any, received: Any) -> None:
    """One node has them all, which is quicker to hear. Only its first pass counts."""
    if waiting and received[0] is not None:
        gradients = zip(_OF_THE_OPERATOR, sent, strict=False)
        waiting.pop()(
            detached(received[0]), {name: detached(each) for name, each in gradients if each is not None}
        )


def on_backward(y: Tensor, inputs: Mapping[str, Tensor], arrived: Arrived, *, copies: bool = False) -> None:
    """Call `arrived` with dy and this call's own share of each gradient, in any shape of the right size.

    `inputs` is keyed by those gradients. `copies` is for a backward pass that may overwrite them meanwhile.
    """
    first: Any = y.grad_fn
    slot = y.output_nr
    if first is None:
        return
    is_operator = "BatchNormBackward" in first.name()
    if first.name().startswith("ViewBackward"):  # which an in-place ReLU would take out of the graph
        first, slot = first.next_functions[0]
    if is_operator:
        first.register_hook(partial(_from_the_operator, [arrived]))
        return
    with torch.enable_grad():  # to find a leaf's node
        exits: dict[Any, list[tuple[int, str]]] = {first: []} | (_exits(first, inputs) or {})
    collector = _Collector(Counter(name for slots in exits.values() for _, name in slots), arrived, copies)
    first.register_prehook(partial(collector.hear_dy, slot))
    for node, slots in exits.items():
        node.register_hook(partial(collector.hear, slots))
