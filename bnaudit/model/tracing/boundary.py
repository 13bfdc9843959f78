"""A frozen or hand-written layer, which calls no operator, read as a batch norm at its boundary."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from bnaudit.case import VECTORS
from bnaudit.model.casting import held_vectors
from bnaudit.model.tracing.call import CapturedCall
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.wording import relative

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6, 0.0)  # for a layer that has its own in its code
_CHANNELS = 8
_HARMLESS_PARTS = (nn.Identity, nn.ReLU)


class NoBatchNormError(Exception):
    """Why a layer that holds a batch norm's tensors cannot be judged as one."""


def vectors_before(module: nn.Module) -> dict[str, Tensor]:
    """To be taken before the call, which may change the running statistics."""
    return {
        name: tensor.detach().flatten().clone() if name.startswith("running") else tensor.detach().flatten()
        for name, tensor in held_vectors(module).items()
    }


def by_formula(call: CapturedCall, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The call's y from torch's own kernel, with its vectors in `dtype`."""
    vectors = [call.vectors[name].to(dtype, copy=True) if name in call.vectors else None for name in VECTORS]
    weight, bias, mean, var = vectors
    y = torch.native_batch_norm(x, weight, bias, mean, var, call.training, call.momentum, call.eps)[0]
    return y.relu() if call.relu else y


def _distance(call: CapturedCall) -> float:
    exact, got = by_formula(call, call.x.double(), torch.float64), call.outputs["y"].double()
    return float(((got - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf))


def at_boundary(module: nn.Module, x: object, y: object, vectors: dict[str, Tensor]) -> CapturedCall:
    """The call as far as the tensors tell it, for `understood` to settle. Raises NoBatchNormError."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point() and x.shape == y.shape):
        raise NoBatchNormError("it does not turn one tensor into another of its shape")
    if x.ndim < 2 or any(len(vector) != x.shape[1] for vector in vectors.values()):
        raise NoBatchNormError("its channels are not on axis 1")
    if x.numel() and x.data_ptr() == y.data_ptr():
        raise NoBatchNormError("it overwrites its input")
    if parts := [type(part).__name__ for part in module.children() if type(part) not in _HARMLESS_PARTS]:
        raise NoBatchNormError(f"it has a {parts[0]} inside")
    momentum, eps = (
        getattr(module, "momentum", None),
        getattr(module, "eps", getattr(module, "epsilon", None)),
    )
    return CapturedCall(
        x=x.detach(),
        vectors=vectors,
        training=module.training,
        momentum=float(momentum) if isinstance(momentum, int | float) else 0.0,
        eps=float(eps) if isinstance(eps, int | float) else math.nan,
        outputs={"y": y.detach()},
        boundary=module,
    )


def understood(call: CapturedCall, known: CapturedCall | None = None) -> CapturedCall:
    """The call with the mode, ReLU and eps that its y shows. Raises NoBatchNormError if none do.

    A layer that is `known` from an earlier call keeps that formula, so its errors are then its own.
    """
    # eps shows most where the variance is least.
    few = call.in_channels(call.vectors["running_var"].float().argsort()[:_CHANNELS].tolist())
    y = few.outputs["y"]
    modes = [known.training] if known else dict.fromkeys((False, call.training and call.n > 1))
    rectified = [known.relu] if known else dict.fromkeys((False, bool(y.min() == 0)))
    constants = _USUAL_EPS if math.isnan(call.eps) else (call.eps,)
    readings = [replace(few, training=t, relu=r, eps=e) for t in modes for r in rectified for e in constants]
    best = min(readings, key=_distance)
    if not known and (distance := _distance(best)) > BROKEN_ABOVE:
        raise NoBatchNormError(
            f"its output is {relative(distance)} from a batch norm's, with or without a ReLU: "
            "it computes something else, or is broken"
        )
    return replace(call, training=best.training, relu=best.relu, eps=best.eps)
