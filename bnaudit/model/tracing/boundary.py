"""A frozen or hand-written layer, which calls no operator, read at its boundary."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

import torch
from torch import Tensor, nn

from bnaudit.case import VECTORS
from bnaudit.model.casting import held_vectors
from bnaudit.model.tracing.call import CapturedCall, in_rows
from bnaudit.ops import BATCH_NORM, OPS
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.wording import relative

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6, 0.0)  # for a layer that has its own in its code
_CHANNELS = 8
_HARMLESS_PARTS = (nn.Identity, nn.ReLU)


class NoBatchNormError(Exception):
    """Why a layer that holds a normalisation's tensors cannot be judged as one."""


class FarOffError(NoBatchNormError):
    """It could be, but for its output."""


def vectors_before(module: nn.Module) -> dict[str, Tensor]:
    """To be taken before the call, which may change the running statistics."""
    return {
        name: tensor.detach().flatten().clone() if name.startswith("running") else tensor.detach().flatten()
        for name, tensor in held_vectors(module).items()
    }


def by_formula(call: CapturedCall, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The call's y from torch's own kernel, with its vectors in `dtype`."""
    known = {name: vector.to(dtype, copy=True) for name, vector in call.vectors.items()}
    if call.op == BATCH_NORM:
        weight, bias, mean, var = map(known.get, VECTORS)
        y = torch.native_batch_norm(x, weight, bias, mean, var, call.training, call.momentum, call.eps)[0]
        return y.relu() if call.relu else y
    sizes = {"normalized_shape": x.shape[-1:], "num_groups": call.groups}
    arguments = map((vars(call) | sizes | known | {"x": x}).get, OPS[call.op].arguments)
    with warnings.catch_warnings(action="ignore"):  # that the weight's dtype is another
        result: Tensor = getattr(nn.functional, call.op)(*arguments)
    return result


def _distance(call: CapturedCall) -> float:
    exact, got = by_formula(call, call.x.double(), torch.float64), call.outputs["y"].double()
    off = (got - exact).norm()
    return float((off / exact.norm()).nan_to_num(math.inf, math.inf)) if off else 0.0


def at_boundary(op: str, module: nn.Module, x: object, y: object, vectors: dict[str, Tensor]) -> CapturedCall:
    """The call as far as the tensors tell it, for `understood` to settle. Raises NoBatchNormError."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point() and x.shape == y.shape):
        raise NoBatchNormError("it does not turn one tensor into another of its shape")
    axis = OPS[op].axis
    x, y = (in_rows(x, 1), in_rows(y, 1)) if axis == -1 else (x, y)
    if x.ndim < 2 or any(len(vector) != x.shape[axis] for vector in vectors.values()):
        raise NoBatchNormError(f"its channels are not on axis {axis}")
    if x.numel() and x.data_ptr() == y.data_ptr():
        raise NoBatchNormError("it overwrites its input")
    if parts := [type(part).__name__ for part in module.children() if type(part) not in _HARMLESS_PARTS]:
        raise NoBatchNormError(f"it has a {parts[0]} inside")
    momentum = getattr(module, "momentum", None)
    eps = next(
        (getattr(module, n) for n in ("eps", "epsilon", "variance_epsilon") if hasattr(module, n)), None
    )
    return CapturedCall(
        op=op,
        x=x.detach(),
        vectors=vectors,
        training=module.training or op != BATCH_NORM,
        momentum=float(momentum) if isinstance(momentum, int | float) else 0.0,
        eps=float(eps) if isinstance(eps, int | float) else math.nan,
        outputs={"y": y.detach()},
        boundary=module,
    )


def _readings(call: CapturedCall) -> Iterator[CapturedCall]:
    # The layer's own mode comes first, since under a weight of 0 every reading fits.
    modes = dict.fromkeys((call.training and call.n > 1, False)) if call.op == BATCH_NORM else (True,)
    weights = [call.vectors]
    if call.op != BATCH_NORM:  # as in Gemma
        weights.append(call.vectors | {"weight": 1 + call.vectors["weight"].double()})
    constants = _USUAL_EPS if math.isnan(call.eps) else (call.eps,)
    for training, vectors, relu, eps in product(
        modes, weights, (False, True)[: 1 + (call.op == BATCH_NORM)], constants
    ):
        yield replace(call, training=training, vectors=vectors, relu=relu, eps=eps)


def understood(call: CapturedCall, known: int | None = None) -> tuple[CapturedCall, int]:
    """The call with the mode, ReLU, weight and eps that its y shows, and the number of that reading.

    If none fits, the one that is `known` from an earlier call holds, and the error is the layer's own.
    Without one, it raises FarOffError.
    """
    variances = call.vectors.get("running_var", torch.zeros(min(call.units, _CHANNELS)))
    # eps shows most where the variance is least, and nothing shows where the weight is 0.
    is_mute = call.vectors.get("weight", variances + 1) == 0 if call.op == BATCH_NORM else variances != 0
    few = call.part(variances.float().masked_fill(is_mute, math.inf).argsort()[:_CHANNELS].tolist())
    is_rectified = bool(few.outputs["y"].min() == 0)
    distances = [_distance(each) if is_rectified >= each.relu else math.inf for each in _readings(few)]
    best = distances.index(min(distances))
    if distances[best] > BROKEN_ABOVE:
        if known is None:
            raise FarOffError(
                f"its output is {relative(distances[best])} from that of {call.op}, so it computes something "
                "else, or is broken"
            )
        best = known
    return reading(call, best), best


def reading(call: CapturedCall, number: int) -> CapturedCall:
    return list(islice(_readings(call), number + 1))[-1]
