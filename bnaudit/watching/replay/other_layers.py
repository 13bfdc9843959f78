"""A call of a layer that is no plain norm, such as a gated one, beside its reference."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.bounds.calls import Call, argument_names
from bnaudit.bounds.judge import Judge
from bnaudit.bounds.kernel_call import results_of
from bnaudit.bounds.module_state import ModuleState
from bnaudit.casting.isolation import private_copy
from bnaudit.floats.formats import FP16
from bnaudit.norms.outputs import GRADIENT_SUFFIX, is_gradient
from bnaudit.paths.base import KernelPath
from bnaudit.paths.user import path_of
from bnaudit.results import OutputError
from bnaudit.results.workloads import Grading, grade_of, worst_grading
from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS
from bnaudit.tracing.intercept_calls import LayerCall
from bnaudit.tracing.nested_tensors import floats_in, map_floats, map_tensors
from bnaudit.watching.replay.base import Replay, changed
from bnaudit.watching.replay.references import Reference, fitted

_ELEMENTS = 1 << 17  # of x, since a derived bound is costly


def _start_of(tensor: Tensor, lead: torch.Size, count: int) -> Tensor:
    """The first few along the last of the leading axes, if it has those."""
    has_them = tensor.ndim > len(lead) and tensor.shape[: len(lead)] == lead
    return tensor.narrow(len(lead) - 1, 0, min(count, lead[-1])) if has_them else tensor


def _cut(whole: LayerCall, has_gradients: bool) -> Any:
    """Copies of the arguments' first samples, and if those are still large, of their first positions."""
    given = whole.args, whole.kwargs
    widths = {size for parameter in whole.module.parameters() for size in parameter.shape}
    for axis in (0, 1):
        x = floats_in(given)[0]
        if x.ndim >= axis + 2 and not (axis and x.shape[1] in widths):
            count = max(2, _ELEMENTS * x.shape[axis] // x.numel())
            given = map_tensors(partial(_start_of, lead=x.shape[: axis + 1], count=count), given)
    return map_floats(lambda tensor: tensor.detach().clone().requires_grad_(has_gradients), given)


class WholeReplay(Replay):
    def __init__(self, whole: LayerCall, autocast: torch.dtype | None, reference: Reference | None) -> None:
        self._template, self._autocast = private_copy(whole.module, None, has_users_hooks=False), autocast
        self.has_gradients = any(y.requires_grad for y in floats_in(whole.result))
        self._args, self._kwargs = _cut(whole, self.has_gradients)
        self.x, self.layout = floats_in((self._args, self._kwargs))[0].detach(), "contiguous"
        reference = reference or fitted(self._layer(), self._args, self._kwargs)
        self.reference, self.op, self.plain_forward = reference, reference.op, reference.source

    def _layer(self, code: str = "") -> nn.Module:
        layer = changed(deepcopy(self._template).to(self.x.device), code)
        layer.forward = self._under_autocast(layer.forward)
        return layer

    def _under_autocast(self, function: Any) -> Any:
        return torch.autocast(self.x.device.type, self._autocast)(function) if self._autocast else function

    def _reference_for(self, layer: nn.Module) -> Any:
        if self.reference.function is None:
            return layer
        return wraps(layer.forward)(self._under_autocast(partial(self.reference.function, layer)))

    def errors(self, code: str = "") -> dict[str, OutputError]:
        """By the names that a plain norm's outputs have, as far as those go."""
        layer = self._layer(code)
        state = ModuleState(layer, reference := self._reference_for(layer))
        call = Call(argument_names(layer, len(self._args)), self._args, self._kwargs, state.tensors)
        with torch.set_grad_enabled(self.has_gradients):
            judge = Judge(reference, state, call)
            results = results_of(layer, state, call.copy(), judge.interface)
            exact = judge.exact_for(results)
        for name, got in results.tensors.items():  # the layer's dtype is its own choice
            results.tensors[name] = got.to(exact[name].dtype) if name in exact else got
        first, errors = judge.interface.returned[0], {}
        answer: Tensor = exact[first].bounded.value.double()
        rounding = ((answer.to(exact[first].dtype).double() - answer).norm() / answer.norm()).nan_to_num(0, 0)
        for name, (error, _) in judge.errors(results, exact).items():
            shown = f"d{name.removesuffix(GRADIENT_SUFFIX)}" if is_gradient(name) else name
            errors["y" if name == first else shown] = error.but(rounding=float(rounding))
        return self._by_size(errors["y"]) if self.reference.is_own_code else errors

    def _by_size(self, y: OutputError) -> dict[str, OutputError]:
        """A bound from its own code excuses each of its roundings, so their cost is held to a fixed limit."""
        roundoff = max(torch.finfo(self._autocast or self.x.dtype).eps / 2, FP16.unit_roundoff)
        is_off = y.overflowed or y.relative > FRAGILE_ROUNDOFFS * roundoff
        return {"y": y.but(verdict="lossy" if is_off else y.verdict, too_wide=False)}

    @staticmethod
    def grade(errors: Mapping[str, OutputError]) -> Grading:
        return worst_grading(grade_of(name, error, errors["y"].rounding) for name, error in errors.items())

    def attempt(self, code: str = "") -> Grading:
        with torch.no_grad():
            before, after = (floats_in(self._layer(each)(*self._args, **self._kwargs)) for each in ("", code))
        is_usable = [y.dtype for y in before] == [y.dtype for y in after] or after[0].dtype == self.x.dtype
        return self.grade(self.errors(code)) if is_usable else Grading("not_run")

    def paths(self) -> Sequence[KernelPath]:
        if self.reference.is_own_code or not self.x.is_cpu:
            return []
        layer = self._layer()
        example = (*self._args, *self._kwargs.values())
        return [path_of(layer, reference=self._reference_for(layer), example=example)]

    def settings(self) -> dict[str, Any]:
        return {"params": "cast" if next(self._template.parameters(), self.x).itemsize == 2 else "fp32"}
