"""Judging a layer that does not fit a plain norm, by running a copy of it while the run goes on."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from bnaudit.casting.isolation import private_copy, without_collectives
from bnaudit.norms.ops import OPS
from bnaudit.tracing.boundary import Boundary, Formula, UnreadableLayerError, vectors_now
from bnaudit.tracing.call import CapturedCall, in_rows
from bnaudit.tracing.intercept_calls import LayerCall, unheard
from bnaudit.tracing.nested_tensors import floats_in
from bnaudit.tracing.norm_layers import possible_ops
from bnaudit.tracing.tensors import autocast_for
from bnaudit.watching.judging import rough_statistics
from bnaudit.watching.layer import LayerWatch, Stream, facts_of
from bnaudit.watching.records import Moment, WorstFacts
from bnaudit.watching.replay.other_layers import WholeReplay
from bnaudit.watching.replay.references import NO_FORMULA, Reference, ordinary_values
from bnaudit.wording import joined, one_line

T = TypeVar("T")


def _apart(task: Callable[[], T], x: Tensor) -> T:
    """In a new thread, since this one is deep in the run's own autograd, autocast and dispatch modes."""

    def run() -> T:
        with unheard(), without_collectives(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            return task()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def formula_of(boundary: Boundary, ops: Collection[str]) -> Formula:
    """One that is far off on its real input may fit on ordinary values. Raises UnreadableLayerError."""

    @torch.no_grad()
    def on_ordinary_values() -> Formula | None:
        try:
            layer = private_copy(boundary.module, None, has_users_hooks=False).to(boundary.x.device)
            x, vectors, low = ordinary_values(boundary.x), vectors_now(layer), autocast
            with torch.autocast(x.device.type, low, enabled=bool(low)):
                y = layer(x.clone())
            return Boundary(layer, x, y, vectors).formula(ops)
        except Exception:  # it fits none there either, or its own code needs more than x
            return None

    autocast = autocast_for(boundary.x)
    try:
        return boundary.formula(ops)
    except UnreadableLayerError:
        if formula := _apart(on_ordinary_values, boundary.x):
            return formula
        raise


def as_call(whole: LayerCall) -> CapturedCall | None:
    """Enough of it to count its steps, and to tell whether it made a NaN. None if it has no values."""
    given, outputs = floats_in((whole.args, whole.kwargs)), floats_in(whole.result)
    if not given or not outputs or not given[0].numel():
        return None
    others = {f"argument {at}": tensor.detach() for at, tensor in enumerate(given[1:], 2)}
    return CapturedCall(
        op=next((op for op in possible_ops(whole.module) if not OPS[op].has_channels), "layer_norm"),
        x=in_rows(given[0].detach(), 1),
        vectors=others | vectors_now(whole.module),
        outputs={"y": outputs[0].detach()},
        boundary=whole.module,
        autocast=autocast_for(given[0]),
    )


def judge_a_copy(
    layer: LayerWatch,
    stream: Stream,
    whole: LayerCall,
    call: CapturedCall,
    moment: Moment,
    given: Reference | None,
) -> str:
    """Returns why the layer cannot pass, whatever its errors."""
    try:
        replay = _apart(lambda: WholeReplay(whole, call.autocast, stream.reference or given), call.x)
        errors = _apart(replay.errors, call.x)
    except Exception as error:  # its own code, or its reference's
        return f"A copy of it could not be judged: {one_line(error)}"
    stream.reference, layer.op = replay.reference, replay.reference.op or layer.op
    layer.has_heard_gradients |= replay.has_gradients
    if not replay.reference.is_own_code:
        layer.remarks.add(f"it is judged against {replay.reference.title}, on a copy, with a random dy")
    if unclear := [name for name, error in errors.items() if error.too_wide]:
        layer.doubt(moment, f"the bound is too wide to tell a right {joined(unclear, 'or')} from a wrong one")
    mean, var = rough_statistics(call)
    worst = WorstFacts(moment.training, float((mean.abs() / (var + call.eps).sqrt()).max()), call.n)
    if layer.add(replay.grade(errors), errors, moment, facts_of(call, call.kernel), worst):
        layer.worst_call = replay
    return NO_FORMULA.format(kind=layer.kind) if replay.reference.is_own_code else ""
