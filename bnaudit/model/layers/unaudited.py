"""Naming the normalisation that was not audited."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from bnaudit.casting.dispatch import Interceptor, operator_name
from bnaudit.model.records import Unaudited
from bnaudit.model.running.module_tracer import ModuleTracer
from bnaudit.norms.ops import OPS
from bnaudit.tracing.modules import ROOT
from bnaudit.tracing.norm_layers import is_batch_norm, possible_ops

_TELLTALES = {"rsqrt", "sqrt", "var", "var_mean", "std", "std_mean"}
_NORM_NAME = re.compile(r"Norm(?!al)|Normali[sz]|BN\b|BN[123][dD]|Frozen")


class HandWritten(Interceptor):
    """Notes the modules that take a variance or a square root themselves, whatever they are called."""

    def __init__(self, tracer: ModuleTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self.modules: dict[str, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func).rstrip("_")
        is_root = name == "pow" and isinstance(args[1], float) and abs(args[1]) == 0.5
        in_forward = torch._C._current_graph_task_id() == -1
        if (name in _TELLTALES or is_root) and in_forward and not self._tracer.in_other_norm:
            self.modules.setdefault(self._tracer.module, name)
        return func(*args, **(kwargs or {}))


def unaudited(
    tracer: ModuleTracer,
    hand_written: HandWritten,
    audited: Collection[str],
    unclear: Mapping[str, str],
    ops: Collection[str],
) -> list[Unaudited]:
    """List what normalises but was not audited, after a run in which `audited` called one of `ops`."""
    found, titles = [], [OPS[op].title for op in ops]
    for name, module in tracer.modules.items():
        kind, is_leaf = tracer.kind_of(name), next(module.children(), None) is None
        ran = tracer.has_run(name)
        other = tracer.other_norms.get(name, "batch norm" if is_batch_norm(module) else "")
        is_own = not set(ops).isdisjoint(possible_ops(module))
        if other and other not in titles:
            reason = f"{other}, which is not among the ops audited"
        elif is_own and name not in audited:
            reason = (
                unclear.get(name, "it never calls torch's operator") if ran else "the model never called it"
            )
        elif name in hand_written.modules and not is_own:
            reason = f"calls {hand_written.modules[name]} itself, so it may be a hand-written normalisation"
        elif ran and is_leaf and name not in audited and _NORM_NAME.search(kind):
            reason = "named like a normalisation, but calls none of the ops audited"
        else:
            continue
        found.append(Unaudited(name or ROOT, kind, reason))
    return found
