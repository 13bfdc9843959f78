"""Group norm followed by SiLU on NCHW, as in diffusion U-Nets."""

import torch
import torch.nn.functional as F
from _common import ALL, HALVES, cases, faults, silu_grad, through, tree_sum, two_pass, variant, welford

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, num_groups, weight, bias, eps=1e-6):
    h = F.group_norm(x.float(), num_groups, weight.float(), bias.float(), eps).type(x.dtype)
    return F.silu(h)


def inputs(dtype):
    shapes = [
        (8, 2, 32, 16, 16),
        (3, 3, 15, 7, 11),
        (4, 48, 16, 8, 8),
        (32, 1, 64, 32, 32),
        (4, 2, 24, 12, 20),
        (2, 2, 16, 24, 24),
    ]
    return [
        (d.act(*s), groups, d.gain(s[1]), d.normal(s[1], std=0.3), 1e-6)
        for d, (groups, *s) in cases(6, dtype, shapes)
    ]


def _grouped(x, groups):
    """fp32 view as (sample, group, channel in group, pixel)."""
    return x.float().reshape(x.shape[0], groups, x.shape[1] // groups, -1)


def _channels(t, groups):
    return t.float().view(groups, -1, 1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, groups, weight, bias, eps, bug):
        xg = _grouped(x, groups)
        mean, var = (s[..., None] for s in two_pass(xg.flatten(2)))
        rstd = torch.rsqrt(var + (1e-5 if bug == "hard_coded_eps" else eps))
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        ctx.groups, ctx.bug = groups, bug
        u = (xg - mean) * rstd * _channels(weight, groups) + _channels(bias, groups)
        return (u / (1 + torch.exp(-u))).reshape(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias, mean, rstd = ctx.saved_tensors
        w, xhat = _channels(weight, ctx.groups), (_grouped(x, ctx.groups) - mean) * rstd
        du = _grouped(dy, ctx.groups) * silu_grad(xhat * w + _channels(bias, ctx.groups))
        db, dw = du.sum(-1, keepdim=True), (du * xhat).sum(-1, keepdim=True)
        if ctx.bug == "weight_outside_reduction":
            c1, c2 = (w * s.sum(2, keepdim=True) for s in (db, dw))
        else:
            c1, c2 = ((w * s).sum(2, keepdim=True) for s in (db, dw))
        dx = rstd * (du * w - (c1 + xhat * c2) / xhat[0, 0].numel())
        dw, db = dw.sum(0).flatten().to(weight.dtype), db.sum(0).flatten().to(bias.dtype)
        return dx.reshape(x.shape).to(x.dtype), None, dw, db, None, None


def _fused(x, num_groups, weight, bias, eps=1e-6, *, bug):
    return _Fused.apply(x, num_groups, weight, bias, eps, bug)


def _scale_shift(x, num_groups, weight, bias, eps=1e-6, *, bug):
    xg = _grouped(x, num_groups)
    mean, var = (s[..., None] for s in welford(xg.flatten(2), 256, bug != "welford_merge"))
    a = torch.rsqrt(var + eps) * _channels(weight, num_groups)
    b = _channels(bias, num_groups) - mean * a
    if bug == "narrow_scale_shift":
        a, b = through(a, x.dtype), through(b, x.dtype)
    return F.silu(torch.addcmul(b, xg, a)).reshape(x.shape).to(x.dtype)


def _channel_moments(x, num_groups, weight, bias, eps=1e-6, *, bug):
    """Moments of each channel first, combined over the group by the law of total variance."""
    xg = _grouped(x, num_groups)
    channel_mean, channel_var = two_pass(xg, tree_sum)
    mean = channel_mean.mean(2, keepdim=True)
    var = (channel_var + (channel_mean - mean).square()).mean(2, keepdim=True)
    w, b = _channels(weight, num_groups), _channels(bias, num_groups)
    if bug == "affine_group_offset":
        w, b = w[:1], b[:1]
    u = through((xg - mean) / (var + eps).sqrt() * w + b, x.dtype)
    return (u * torch.sigmoid(u)).reshape(x.shape).to(x.dtype)


SOUND = {
    "tiled_manual_backward": variant(_fused),
    "welford_scale_shift": variant(_scale_shift),
    "channel_moments": variant(_channel_moments),
}
FAULTY = faults(
    ("affine_group_offset", _channel_moments, ALL, "Every group reads the first group's weight and bias."),
    ("welford_merge", _scale_shift, ALL, "Merging Welford tiles omits the term for their differing means."),
    ("hard_coded_eps", _fused, ALL, "The eps argument is ignored in favour of a built-in 1e-5."),
    ("narrow_scale_shift", _scale_shift, HALVES, "The fused scale and shift are stored in the input dtype."),
    ("weight_outside_reduction", _fused, ALL, "Backward only: dx moves the weight out of the group's sums."),
)
