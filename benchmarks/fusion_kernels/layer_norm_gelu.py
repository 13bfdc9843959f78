"""Affine layer norm followed by the exact (erf) GELU."""

import math

import torch
import torch.nn.functional as F
from _common import (
    ALL,
    HALVES,
    cases,
    faults,
    lane_sum,
    next_pow2,
    norm_dx,
    pad_to,
    rows,
    through,
    tree_sum,
    two_pass,
    variant,
    welford,
)

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL
_SQRT_HALF = math.sqrt(0.5)


def reference(x, weight, bias, eps=1e-5):
    return F.gelu(F.layer_norm(x, (x.shape[-1],), weight, bias, eps))


def inputs(dtype):
    shapes = [(64, 512), (29, 389), (1500, 64), (12, 3072), (4, 10, 768), (32, 1024)]
    return [(d.act(*s), d.gain(s[-1]), d.normal(s[-1], std=0.3), 1e-5) for d, s in cases(5, dtype, shapes)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, bug):
        mean, var = two_pass(x.float(), lane_sum)
        rstd = torch.rsqrt(var + eps)
        u = (x.float() - mean) * rstd * weight.float() + bias.float()
        if bug == "narrow_saved_statistics":
            mean, rstd = through(mean, x.dtype), through(rstd, x.dtype)
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        ctx.bug = bug
        return (0.5 * u * (1 + torch.erf(u * _SQRT_HALF))).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias, mean, rstd = ctx.saved_tensors
        xhat = (x.float() - mean) * rstd
        u = xhat * weight.float()
        if ctx.bug != "recompute_without_bias":
            u = u + bias.float()
        slope = 0.5 * (1 + torch.erf(u * _SQRT_HALF)) + u * torch.exp(-0.5 * u * u) / math.sqrt(2 * math.pi)
        du = dy.float() * slope
        dx, dw, db = norm_dx(du * weight.float(), xhat, rstd), rows(du * xhat).sum(0), rows(du).sum(0)
        return dx.to(x.dtype), dw.to(weight.dtype), db.to(bias.dtype), None, None


def _fused(x, weight, bias, eps=1e-5, *, bug):
    return _Fused.apply(x, weight, bias, eps, bug)


def _single_block(x, weight, bias, eps=1e-5, *, bug):
    n = x.shape[-1]
    block = pad_to(x.float(), next_pow2(n))
    centred = block - tree_sum(block) / n
    if bug != "unmasked_lanes":
        centred = torch.where(torch.arange(block.shape[-1]) < n, centred, 0.0)
    u = centred[..., :n] / (tree_sum(centred * centred) / n + eps).sqrt() * weight.float() + bias.float()
    return (u * 0.5 * torch.erfc(-u * _SQRT_HALF)).to(x.dtype)


def _welford_epilogue(x, weight, bias, eps=1e-5, *, bug):
    xf = x.float()
    mean, var = welford(xf)
    var = var.clamp(min=eps) if bug == "eps_as_floor" else var + eps
    u = through(torch.addcmul(bias.float(), xf - mean, var.rsqrt() * weight.float()), x.dtype)
    return F.gelu(u, approximate="tanh" if bug == "tanh_gelu" else "none").to(x.dtype)


SOUND = {
    "lanes_manual_backward": variant(_fused),
    "masked_block_erfc": variant(_single_block),
    "welford_epilogue": variant(_welford_epilogue),
}
FAULTY = faults(
    ("unmasked_lanes", _single_block, ALL, "Lanes past the row's end each add mean^2 to the squared sum."),
    ("tanh_gelu", _welford_epilogue, ALL, "The tanh approximation stands in for the exact GELU."),
    ("eps_as_floor", _welford_epilogue, ALL, "The divisor is sqrt(max(var, eps)), not sqrt(var + eps)."),
    ("narrow_saved_statistics", _fused, HALVES, "Backward only: mean and rstd are saved in the input dtype."),
    ("recompute_without_bias", _fused, ALL, "Backward only: GELU's input is recomputed without the bias."),
)
