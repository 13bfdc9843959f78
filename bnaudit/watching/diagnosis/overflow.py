"""Where the first NaN or inf came from, by running its pass again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnaudit.casting.dispatch import Interceptor, operator_name
from bnaudit.casting.keeping import keep_batchnorm_fp32
from bnaudit.floats.formats import FP16
from bnaudit.tracing.modules import ROOT
from bnaudit.tracing.nested_tensors import floats_in, map_floats
from bnaudit.tracing.norm_layers import is_batch_norm
from bnaudit.watching.diagnosis.modules import Change, ModelChange, fp32_modules
from bnaudit.watching.judging import is_finite
from bnaudit.watching.records import Explanation, Fix
from bnaudit.watching.snapshot import Snapshot
from bnaudit.wording import number, percentage

_OPERATORS = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), "a matrix product")
_OPERATORS |= {"add": "a sum", "mul": "a product", "_to_copy": "a value that is cast to fp16"}
_NEAR_FP32 = 0.02
_SEEDS = 3  # dropout's masks are not the run's own


class _Crossing(NamedTuple):
    """Tensors going into a module, or coming out."""

    running: str  # the innermost module whose own code last touched them
    has_nan: bool
    largest: float
    overflow: tuple[str, float] | None  # the first value since the last crossing that fp16 could not hold


class _Trace(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.crossings: list[_Crossing] = []
        self._stack = [""]
        self._overflow: tuple[str, float] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_fp16 = isinstance(result, Tensor) and result.dtype == torch.float16
        if is_fp16 and not (self._overflow or func.is_view or func._schema.is_mutable or is_finite(result)):
            wide = func(
                *map_floats(Tensor.float, args), **{k: v for k, v in (kwargs or {}).items() if k != "dtype"}
            )
            if floats_in(args) and FP16.largest < (size := float(wide.abs().max())) < torch.inf:
                self._overflow = _OPERATORS.get(name := operator_name(func), f"the result of {name}"), size
        return result

    def __call__(self, name: str, is_leaving: bool, tensors: list[Tensor]) -> None:
        sizes = [float(tensor.abs().max()) for tensor in tensors if tensor.numel()]
        has_nan = any(map(math.isnan, sizes))
        largest = math.inf if has_nan else max(sizes, default=0)
        self.crossings.append(_Crossing(self._stack[-1], has_nan, largest, self._overflow))
        self._stack, self._overflow = self._stack[:-1] if is_leaving else [*self._stack, name], None


def _place(crossing: _Crossing, snapshot: Snapshot) -> str:
    return f"{crossing.running or ROOT!r} ({type(snapshot.model.get_submodule(crossing.running)).__name__})"


def _distance(got: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = ((a.double() - b.double()).norm() / b.double().norm() for a, b in zip(got, exact, strict=True))
    return max((float(error.nan_to_num(0)) for error in errors), default=0.0)


def _in_bf16(snapshot: Snapshot) -> ModelChange:
    words = "Use bf16, which has the range of fp32."
    if snapshot.autocast:
        code = f'with torch.autocast("{snapshot.device}", dtype=torch.bfloat16):'
        return ModelChange(f"{words} The GradScaler can stay:", code, lambda model: None, torch.bfloat16)
    words += " Cast the inputs to it too, and the model with:"
    if any(map(is_batch_norm, snapshot.model.modules())):
        code = 'import bnaudit\nbnaudit.keep_batchnorm_fp32(model, "bf16")'
        return ModelChange(
            words, code, lambda model: keep_batchnorm_fp32(model.float(), "bf16"), torch.bfloat16
        )
    return ModelChange(words, "model.to(torch.bfloat16)", nn.Module.bfloat16, torch.bfloat16)


def _fixes(snapshot: Snapshot, seed: int, wide: _Trace) -> tuple[Fix, ...]:
    """bf16 comes first, since it holds however far values grow, unless it is itself far from fp32."""

    def is_fixed(change: Change, low: torch.dtype | None = None) -> bool:
        snapshot.run(change, low, seed, trace := _Trace())
        return _first_lost(trace, wide) is None

    exact, wider = snapshot.run_in_fp32(seed), _in_bf16(snapshot)
    changes = [wider] if snapshot.low == torch.float16 and is_fixed(wider.change, wider.low) else []
    changes += filter(None, [fp32_modules(snapshot, is_fixed, in_every_block=True)])
    distances = {each: _distance(snapshot.run(each.change, each.low, seed), exact) for each in changes}
    tried = "On the batch of {}, the model's output is then finite, and {} from its output in fp32."
    return tuple(
        Fix(each.words, each.code, tried.format(snapshot.moment, percentage(distances[each])))
        for each in sorted(changes, key=lambda each: max(distances[each], _NEAR_FP32))
    )


def _first_lost(own: _Trace, wide: _Trace) -> int | None:
    """A model may mask with -inf on purpose, and then does so in fp32 too."""
    pairs = enumerate(zip(own.crossings, wide.crossings, strict=False))
    return next(
        (at for at, (a, b) in pairs if a.has_nan > b.has_nan or b.largest < a.largest == torch.inf), None
    )


def _from_weights(name: str, snapshot: Snapshot) -> Explanation:
    words = f"The parameter {name!r} already held it before the pass began."
    if snapshot.model.get_parameter(name).dtype != torch.float16:
        return Explanation(
            "non_finite_weights", words, hint="Clip the gradients, or lower the learning rate."
        )
    return Explanation(
        "non_finite_weights",
        words,
        hint="The weights are in fp16. If you use Adam, its eps and squared gradients "
        "can round to 0 there, so that it divides 0 by 0. "
        "Leave the model in fp32, and train under torch.autocast with a GradScaler.",
    )


def explain_non_finite(snapshot: Snapshot) -> tuple[str, Explanation]:
    """The module that made it, if one did, and why."""
    if snapshot.why_missing:
        return "", Explanation(
            hint=f"That pass could not be run again to trace it, since {snapshot.why_missing}."
        )
    if any(tensor.isnan().any() for tensor in floats_in(snapshot.inputs)) or not all(
        map(is_finite, floats_in(snapshot.inputs)[:1])
    ):
        words = f"The batch of {snapshot.moment} already held it when the model was called."
        hint = (
            "Check each batch with x.isfinite().all() before the model gets it, and before any cast to fp16."
        )
        return "", Explanation("non_finite_input", words, hint=hint)
    spoiled = (name for name, parameter in snapshot.model.named_parameters() if not is_finite(parameter))
    if name := next(spoiled, ""):
        return "", _from_weights(name, snapshot)
    for seed in range(_SEEDS):
        snapshot.run(seed=seed, observer=(own := _Trace()))
        snapshot.run_in_fp32(seed, wide := _Trace())
        if (at := _first_lost(own, wide)) is not None:
            place = _place(first_lost := own.crossings[at], snapshot)
            words = f"It starts in {place}, which is finite when the same pass runs in fp32."
            if overflow := first_lost.overflow:
                words = (
                    f"An fp16 overflow. In {place}, {overflow[0]} reaches {number(overflow[1])}, "
                    f"and fp16 ends at {number(FP16.largest)}."
                )
            return first_lost.running or ROOT, Explanation(
                "range_overflow", words, _fixes(snapshot, seed, wide)
            )
        if first := next((each for each in wide.crossings if each.has_nan), None):
            words = (
                f"It starts in {_place(first, snapshot)}, and does so in fp32 too, so the "
                "16-bit format is not the cause."
            )
            words = words if snapshot.low else f"It starts in {_place(first, snapshot)}, from finite inputs."
            hint = (
                "Look there for a division by 0, a root or logarithm of a negative number, or "
                "values that have diverged."
            )
            return first.running or ROOT, Explanation("invalid_operation", words, hint=hint)
    return "", Explanation(hint="It did not come back when that pass was run again on the CPU.")
