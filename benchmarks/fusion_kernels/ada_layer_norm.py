"""Adaptive layer norm on (batch, tokens, width): layer_norm(x) * (1 + scale) + shift, per sample."""

import torch
import torch.nn.functional as F
from _common import (
    ALL,
    HALVES,
    cases,
    faults,
    lane_sum,
    norm_dx,
    rms_dx,
    rows,
    tree_sum,
    two_pass,
    variant,
    welford,
)

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, scale, shift, eps=1e-6):
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
    return (normed * (1 + scale.float()[:, None]) + shift.float()[:, None]).type_as(x)


def inputs(dtype):
    shapes = [(4, 32, 384), (3, 13, 251), (2, 700, 64), (1, 24, 1152), (2, 16, 768), (5, 8, 1024)]
    return [
        (d.act(*s, offset=500.0), d.normal(s[0], s[2], std=0.3), d.normal(s[0], s[2], std=0.3), 1e-6)
        for d, s in cases(3, dtype, shapes)
    ]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, shift, eps, bug):
        mean, var = welford(x.float())
        rstd = torch.rsqrt(var + eps)
        gain = (1 + scale).float() if bug == "narrow_one_plus_scale" else 1 + scale.float()
        ctx.save_for_backward(x, gain, mean, rstd)
        ctx.bug = bug
        return torch.addcmul(shift.float()[:, None], (x.float() - mean) * rstd, gain[:, None]).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, gain, mean, rstd = ctx.saved_tensors
        dy, xhat = dy.float(), (x.float() - mean) * rstd
        dx = (rms_dx if ctx.bug == "dx_without_mean_term" else norm_dx)(dy * gain[:, None], xhat, rstd)
        return dx.to(x.dtype), (dy * xhat).sum(1).to(x.dtype), dy.sum(1).to(x.dtype), None, None


def _fused(x, scale, shift, eps=1e-6, *, bug):
    return _Fused.apply(x, scale, shift, eps, bug)


def _flat_rows(x, scale, shift, eps=1e-6, *, bug):
    batch, tokens, n = x.shape
    xf, row = rows(x.float()), torch.arange(batch * tokens)
    sample = row % batch if bug == "sample_index_modulo" else row // tokens
    mean, var = two_pass(xf, tree_sum)
    if bug == "unbiased_variance":
        var = var * (n / (n - 1))
    xhat = (xf - mean) / (var + eps).sqrt()
    return (xhat + xhat * scale.float()[sample] + shift.float()[sample]).view(x.shape).to(x.dtype)


def _pivoted(x, scale, shift, eps=1e-6, *, bug):
    """Sums of d and d * d in one sweep, where d is x less a robust estimate of the row's centre."""
    d, n = x.float(), x.shape[-1]
    if bug != "raw_moments":
        d = d - d.detach()[..., :64].median(-1, keepdim=True).values
    mean = lane_sum(d) / n
    rstd = torch.rsqrt((lane_sum(d * d) / n - mean * mean).clamp(min=0) + eps)
    a = rstd * (1 + scale.float()[:, None])
    return (d * a + (shift.float()[:, None] - mean * a)).to(x.dtype)


SOUND = {
    "welford_manual_backward": variant(_fused),
    "flat_rows_two_pass": variant(_flat_rows),
    "pivoted_scale_shift": variant(_pivoted),
}
FAULTY = faults(
    ("sample_index_modulo", _flat_rows, ALL, "A row's sample is row % batch instead of row // tokens."),
    ("unbiased_variance", _flat_rows, ALL, "The variance divides by n - 1."),
    ("raw_moments", _pivoted, ALL, "The variance is E[x^2] - E[x]^2, which cancels under a mean offset."),
    ("narrow_one_plus_scale", _fused, HALVES, "1 + scale is formed in the input dtype, before the upcast."),
    ("dx_without_mean_term", _fused, ALL, "Backward only: dx uses the RMS-norm formula, with no mean term."),
)
