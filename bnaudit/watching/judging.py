"""Scoring a few channels of a real call."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bnaudit.cases.case import Conventions
from bnaudit.conclusion.phrases import is_below_fp16
from bnaudit.errors import InputError
from bnaudit.floats.formats import parse_format
from bnaudit.measure.plain import is_rounded_before_weight
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, RUNNING_STATISTICS
from bnaudit.results import OutputError
from bnaudit.results.workloads import Grading, graded_outputs
from bnaudit.tracing.call import CapturedCall, dense_array
from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS
from bnaudit.tracing.modules import HALVES

_ENOUGH_VALUES = 1024  # of a channel, to rank it by its statistics
_LEAST_OFFSET = 16  # |mean|/std, below which rounding x is within the limit
_SLIGHT = 10  # times


@dataclass(frozen=True, eq=False)
class Judged:
    call: CapturedCall  # on the host, and only the channels and tensors that were judged
    errors: dict[str, OutputError]
    offset: float
    rounds_before_weight: bool

    @property
    def grading(self) -> Grading:
        """That of y if no other output has a worse grade, since the others follow from it."""
        worst, y = graded_outputs(self.errors), graded_outputs({"y": self.errors["y"]})
        return y if y.grade == worst.grade == "broken" and not worst.trouble else worst

    @property
    def ill_conditioned(self) -> list[str]:
        """The outputs that this call's input cannot tell from garbage."""
        fmt = parse_format(self.call.x.dtype)
        return [name for name, error in self.errors.items() if error.is_inconclusive(fmt)]


def is_slight(error: float | None, rounding: float | None) -> bool:
    """Whether a relative error is near that of rounding alone, or less than any 16-bit run lives with."""
    return error is not None and (error <= _SLIGHT * (rounding or 0) or is_below_fp16(error))


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(total(tensor).item()) or bool(tensor.isfinite().all())


def total(tensor: Tensor) -> Tensor:
    """Finite only if every element is. It is the quickest pass that tells, in any layout."""
    return tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)


def rough_statistics(call: CapturedCall) -> tuple[Tensor, Tensor]:
    """Each unit's mean and variance, from the first samples of the batch."""
    if not call.training:
        return call.vectors["running_mean"].float(), call.vectors["running_var"].float()
    if not call.grouping.spans_batch:
        return torch.var_mean(call.grouping.as_rows(call.x)[: call.units].float(), 1, correction=0)[::-1]
    x = call.x[: math.ceil(_ENOUGH_VALUES * len(call.x) / call.n)].float()
    axes = (0, *range(2, x.ndim))
    mean = x.mean(axes, keepdim=True)
    return mean.flatten(), (x - mean).square_().mean(axes)


def headrooms(call: CapturedCall, var: Tensor) -> dict[str, float]:
    """The factor by which each tensor may grow before it overflows its format. For a variance, that of x."""
    tensors = {"x": call.x, "y": call.outputs["y"]}
    sizes = {
        name: float(torch.maximum(t.amax(), -t.amin())) / torch.finfo(t.dtype).max
        for name, t in tensors.items()
    }
    if call.training and "running_var" in call.vectors:
        sizes["running_var"] = math.sqrt(
            float(var.max())
            * call.n
            / max(call.n - 1, 1)
            / torch.finfo(call.vectors["running_var"].dtype).max
        )
    return {name: 1 / size for name, size in sizes.items() if 0 < size < math.inf}


def cost_of_rounding_x(
    call: CapturedCall, mean: Tensor, var: Tensor, model: nn.Module | None
) -> tuple[float, torch.dtype]:
    """The relative error of y from x's rounding, or 0 if that is within the limit; and the 16-bit dtype.

    It is spread evenly over one ULP of the mean. A constant channel is left out, since it may be exact.
    """
    if not OPS[call.op].centred or not ((mean.square() > _LEAST_OFFSET**2 * var) & (var > 0)).any():
        return 0.0, call.x.dtype
    # An x that was widened on its way here has no more digits for that.
    own = (tensor.dtype for tensor in (model.parameters() if model else ()))
    dtype = next((each for each in (call.x.dtype, call.autocast, *own) if each in HALVES), None)
    if dtype is None or not torch.equal(call.x.to(dtype).to(call.x.dtype), call.x):
        return 0.0, call.x.dtype
    ulp = mean.abs().log2().floor().exp2() * torch.finfo(dtype).eps
    shares = (ulp.square() / 12 / (var + call.eps)).clamp(max=1) * (var > 0)
    error = float(shares.nan_to_num(0).mean().sqrt())
    return error if error > FRAGILE_ROUNDOFFS * torch.finfo(dtype).eps / 2 else 0.0, dtype


def _without(call: CapturedCall, names: tuple[str, ...]) -> CapturedCall:
    vectors, outputs = (
        {k: t for k, t in own.items() if k not in names} for own in (call.vectors, call.outputs)
    )
    return replace(call, vectors=vectors, outputs=outputs, dy=None if "dy" in names else call.dy)


def has_gradients(call: CapturedCall) -> bool:
    """Any to judge. In fp16 an overflow is left to loss scaling, and counts if it reaches the weights."""
    gradients = [tensor for name, tensor in call.outputs.items() if name in BACKWARD]
    if call.dy is None or not gradients:
        return False
    return is_finite(call.dy) and (call.x.dtype != torch.float16 or all(map(is_finite, gradients)))


def judge(call: CapturedCall) -> Judged | None:
    """None where there is no exact answer, as for an input that holds NaN.

    On centred rows a layer norm and an RMS norm have the same y, so there the gradients tell which it is.
    """
    judged = _judge_as_given(call)
    is_either = call.boundary is not None and not OPS[call.op].has_channels and "bias" not in call.vectors
    if judged and is_either and judged.grading.grade != "accurate":
        other = _judge_as_given(replace(call, op="rms_norm" if OPS[call.op].centred else "layer_norm"))
        return other if other and other.grading.grade == "accurate" else judged
    return judged


def _judge_as_given(call: CapturedCall) -> Judged | None:
    if not has_gradients(call):
        call = _without(call, ("dy", *BACKWARD))
    statistics = [call.vectors[name] for name in RUNNING_STATISTICS if name in call.vectors]
    if call.training and (call.boundary is not None or not all(map(is_finite, statistics))):
        call = _without(call, RUNNING_STATISTICS)  # a hand-written layer has its own rule for them
    try:
        case, outputs = call.as_case(), {name: dense_array(t) for name, t in call.outputs.items()}
        rounds = call.boundary is not None and is_rounded_before_weight(case, Conventions(), outputs["y"])
        scorer = scorer_for(case, Conventions(rounds_before_weight=rounds))
        errors = scorer.score(outputs, any_format=True)
    except InputError:
        return None
    return Judged(replace(call, boundary=None), errors, scorer.largest_offset(), rounds)
