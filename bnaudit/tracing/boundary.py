"""A frozen or hand-written layer, which calls no operator, read at its boundary.

Its op is that of the formula which its output fits.
"""

import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn

from bnaudit.cases.case import VECTORS
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.paths.torch_tensors import moved
from bnaudit.results.severity import WRONG_SHARE
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.tracing.call import CapturedCall, in_rows
from bnaudit.tracing.norm_layers import held_eps, held_vectors, is_batch_norm, possible_ops
from bnaudit.tracing.tensors import autocast_for
from bnaudit.wording import relative

USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6, 0.0)  # for a layer that has its own in its code
_UNITS = 8  # channels, groups or rows, by which a formula is chosen
_HARMLESS_PARTS = (nn.Identity, nn.ReLU)
_CLEARLY_NEARER = 2  # times, for an op that was not asked for to be chosen over one that was


class UnreadableLayerError(Exception):
    """Why a layer that may be a normalisation cannot be judged as one."""


@dataclass(frozen=True)
class Formula:
    op: str
    last_axes: int = 0  # that a layer or RMS norm normalises. With 0, it is axis 1
    groups: int = 0
    training: bool = True
    one_plus_weight: bool = False  # as in Gemma
    relu: bool = False
    eps: float = 1e-5


def vectors_now(module: nn.Module) -> dict[str, Tensor]:
    """The running statistics are copied, since a call may change them."""
    return {
        name: tensor.detach().flatten().clone() if name.startswith("running") else tensor.detach().flatten()
        for name, tensor in held_vectors(module).items()
    }


def by_formula(call: CapturedCall, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The call's y from torch's own kernel, with its vectors in `dtype`."""
    known = {name: vector.to(dtype, copy=True) for name, vector in call.vectors.items()}
    if OPS[call.op].spans_batch:
        weight, bias, mean, var = map(known.get, VECTORS)
        y = torch.native_batch_norm(x, weight, bias, mean, var, call.training, call.momentum, call.eps)[0]
        return y.relu() if call.relu else y
    sizes = {"normalized_shape": x.shape[-1:], "num_groups": call.groups}
    arguments = map((vars(call) | sizes | known | {"x": x}).get, OPS[call.op].arguments)
    with warnings.catch_warnings(action="ignore"):  # that the weight's dtype is another
        result: Tensor = OPS[call.op].function(*arguments)
    return result


def _telling_units(call: CapturedCall) -> list[int]:
    """eps shows most where the variance is least, and nothing shows where the weight is 0."""
    if not OPS[call.op].spans_batch:
        return list(range(min(call.units, _UNITS)))
    variances = call.vectors.get("running_var", call.x.new_zeros(call.units)).float()
    is_mute = call.vectors.get("weight", variances + 1) == 0
    units: list[int] = variances.masked_fill(is_mute, math.inf).argsort()[:_UNITS].tolist()
    return units


def _distance(few: CapturedCall) -> float:
    """The relative error of y, for a call on the host."""
    got = few.outputs["y"].double()
    if few.relu and got.min() != 0:
        return math.inf
    exact = by_formula(few, few.x.double(), torch.float64)
    if not OPS[few.op].centred and "bias" in few.vectors:
        exact += few.vectors["bias"]
    off = (got - exact).norm()
    return float((off / exact.norm()).nan_to_num(math.inf, math.inf)) if off else 0.0


@dataclass(frozen=True, eq=False)
class Boundary:
    """What went into a layer and what came out."""

    module: nn.Module
    x: Tensor
    y: Tensor
    vectors: dict[str, Tensor]  # from before the call

    def as_call(self, formula: Formula) -> CapturedCall:
        x, y, vectors = self.x, self.y, dict(self.vectors)
        is_over_channels = not OPS[formula.op].has_channels and not formula.last_axes
        if is_over_channels:
            x, y = x.movedim(1, -1), y.movedim(1, -1)
        elif formula.last_axes:
            x, y = in_rows(x, formula.last_axes), in_rows(y, formula.last_axes)
        if formula.one_plus_weight:
            vectors["weight"] = 1 + vectors["weight"].to(torch.promote_types(x.dtype, torch.float32))
        momentum = getattr(self.module, "momentum", None)
        return CapturedCall(
            op=formula.op,
            x=x,
            vectors=vectors,
            groups=formula.groups,
            training=formula.training,
            momentum=float(momentum) if isinstance(momentum, int | float) else 0.0,
            eps=formula.eps,
            relu=formula.relu,
            outputs={"y": y},
            boundary=self.module,
            is_over_channels=is_over_channels,
            autocast=autocast_for(x),
        )

    def _reductions(self) -> Iterator[Formula]:
        """Each op, over each set of axes that the layer's vectors fit."""
        shape, widths = self.x.shape, {len(vector) for vector in self.vectors.values()}
        fits_channels = len(shape) > 1 and widths <= {shape[1]}
        has_batch = fits_channels and self.x.numel() > shape[1]
        if is_batch_norm(self.module):
            # The layer's own mode comes first, since under a weight of 0 every formula fits.
            modes = dict.fromkeys((self.module.training and has_batch, False))
            yield from (Formula(BATCH_NORM, training=training) for training in modes if fits_channels)
            return
        last_axes = next((k for k in range(1, len(shape) + 1) if widths <= {math.prod(shape[-k:])}), 0)
        has_image = fits_channels and math.prod(shape[2:]) > 1 and len(shape) <= 5
        groups = getattr(self.module, "num_groups", getattr(self.module, "groups", None))
        for op in ("layer_norm", "rms_norm"):
            if last_axes:
                yield Formula(op, last_axes)
            if has_image:
                yield Formula(op)
        if fits_channels and isinstance(groups, int) and groups > 0 and shape[1] % groups == 0:
            yield Formula("group_norm", groups=groups)
        if has_image:
            yield Formula("instance_norm")
        if has_batch:
            yield Formula(BATCH_NORM)

    def _distances(self, reduction: Formula) -> Iterator[tuple[Formula, float]]:
        eps = held_eps(self.module)
        constants = (float(eps),) if isinstance(eps, int | float) else USUAL_EPS
        relus = (False, True) if OPS[reduction.op].fuses_relu else (False,)
        adds_one = (
            (False, True)
            if OPS[reduction.op].allows("one_plus_weight") and "weight" in self.vectors
            else (False,)
        )
        for one_plus_weight in adds_one:
            call = self.as_call(replace(reduction, one_plus_weight=one_plus_weight))
            few = call.part(_telling_units(call))
            for relu, eps in product(relus, constants):
                formula = replace(reduction, one_plus_weight=one_plus_weight, relu=relu, eps=eps)
                yield formula, _distance(replace(few, relu=relu, eps=eps))

    def formula(self, ops: Collection[str], known: Formula | None = None) -> Formula:
        """The one that y fits, which on a tie is one of `ops`.

        If none fits, the one that is `known` from an earlier call holds, and the error is the layer's own.
        Without one, it raises UnreadableLayerError.
        """
        likely = possible_ops(self.module)
        reductions = [each for each in self._reductions() if known is None or each.op in ops]
        reductions.sort(key=lambda each: (each.op not in ops, each.op not in likely))
        distances = dict(pair for reduction in reductions for pair in self._distances(reduction))
        if not distances:
            raise UnreadableLayerError("its vectors fit neither axis 1 of its input nor the last axes")
        best = min(distances, key=lambda each: distances[each] * (1 if each.op in ops else _CLEARLY_NEARER))
        is_biased_rms = not OPS[best.op].centred and "bias" in self.vectors
        if known is not None and (distances[best] > BROKEN_ABOVE or is_biased_rms):
            return known
        if distances[best] > BROKEN_ABOVE:
            raise UnreadableLayerError(
                f"its output is {relative(distances[best])} from that of the nearest formula, "
                f"{OPS[best.op].title}, so it computes something else, or is broken"
            )
        if is_biased_rms:
            raise UnreadableLayerError(
                "it subtracts no mean and adds a bias, which none of the five norms does"
            )
        return best


def at_boundary(module: nn.Module, given: list[Tensor], y: object, vectors: dict[str, Tensor]) -> Boundary:
    """`given` are the tensors that its forward took. Raises UnreadableLayerError."""
    if len(given) != 1:
        raise UnreadableLayerError(f"it takes {len(given)} tensors")
    (x,) = given
    if not (isinstance(y, Tensor) and x.is_floating_point() and x.shape == y.shape):
        raise UnreadableLayerError("it does not turn one tensor into another of its shape")
    if x.numel() and x.data_ptr() == y.data_ptr():
        raise UnreadableLayerError("it overwrites its input")
    if parts := [type(part).__name__ for part in module.children() if type(part) not in _HARMLESS_PARTS]:
        raise UnreadableLayerError(f"it has a {parts[0]} inside")
    if "weight" not in vectors and (names := [name for name, _ in module.named_parameters()]):
        raise UnreadableLayerError(f"it has no weight by a usual name, only {', '.join(names)}")
    return Boundary(module, x.detach(), y.detach(), vectors)


def has_moving_averages(call: CapturedCall) -> bool:
    """Whether a hand-written batch norm has just moved its running statistics toward the batch's.

    The rule is the layer's own, so the momentum may weight either side, and the variance be biased or not.
    """
    assert call.boundary is not None
    units = _telling_units(call)
    few, now = call.part(units), vectors_now(call.boundary)
    old = torch.stack([few.vectors[name] for name in RUNNING_STATISTICS]).double()
    stored = moved(torch.stack([now[name][units] for name in RUNNING_STATISTICS]), "cpu")
    var, mean = torch.var_mean(few.grouping.as_rows(few.x).double(), 1, correction=0)
    step = stored - old
    for batch in (torch.stack([mean, var]), torch.stack([mean, var * call.n / (call.n - 1)])):
        fitted = float((step * (batch - old)).sum() / (batch - old).square().sum().clamp(min=1e-300))
        size = batch.abs() + torch.stack([var.sqrt(), torch.zeros_like(var)])
        rounding = 2 * torch.finfo(stored.dtype).eps * (old.abs() + step.abs())
        for momentum in (call.momentum, 1 - call.momentum) if call.momentum else (fitted,):
            is_near = (step - momentum * (batch - old)).abs() <= WRONG_SHARE * momentum * size + rounding
            if momentum > 0 and is_near.all():
                return True
    return getattr(call.boundary, "momentum", None) == 0 and not step.any()
