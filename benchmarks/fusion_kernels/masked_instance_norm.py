"""Instance norm over the valid frames of (batch, channels, time); padded frames come out as zero."""

import torch
from _common import ALL, HALVES, cases, faults, lane_sum, through, tree_sum, two_pass, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, mask, weight, bias, eps=1e-5):
    keep, h = mask.unsqueeze(1).float(), x.float()
    frames = keep.sum(dim=2, keepdim=True).clamp(min=1)
    mean = (h * keep).sum(dim=2, keepdim=True) / frames
    var = (((h - mean) * keep) ** 2).sum(dim=2, keepdim=True) / frames
    h = (h - mean) / torch.sqrt(var + eps)
    return ((h * weight[:, None] + bias[:, None]) * keep).to(x.dtype)


def inputs(dtype):
    shapes = [
        (16, 200, (200, 150, 97, 64)),
        (7, 131, (131, 30, 0, 77, 9)),
        (96, 48, tuple(range(18, 49, 2))),
        (8, 512, (512, 301, 128)),
        (6, 3000, (3000, 2501, 2051)),
        (12, 256, (256, 190, 100, 33)),
    ]
    out = []
    for d, (c, time, lengths) in cases(12, dtype, shapes):
        mask = torch.arange(time) < torch.tensor(lengths)[:, None]
        if d.regime == "large":
            mask = mask.flip(1)  # left padding
        out.append((d.act(len(lengths), c, time), mask, d.gain(c), d.normal(c, std=0.3), 1e-5))
    return out


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask, weight, bias, eps, bug):
        keep, xf = mask[:, None], x.float()
        count = keep.sum(-1, keepdim=True).clamp(min=1).float()
        if bug == "narrow_count":
            count = through(count, x.dtype)
        loaded = torch.where(keep, xf, 0.0)
        centred = loaded - lane_sum(loaded) / count
        if bug != "padding_in_variance":
            centred = torch.where(keep, centred, 0.0)
        rstd = torch.rsqrt(lane_sum(centred * centred) / count + eps)
        xhat = torch.where(keep, centred * rstd, 0.0)
        ctx.save_for_backward(xhat, keep, weight, rstd, count)
        ctx.bug = bug
        return torch.where(keep, xhat * weight.float()[:, None] + bias.float()[:, None], 0.0).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        xhat, keep, weight, rstd, count = ctx.saved_tensors
        g = torch.where(keep, dy.float(), 0.0)
        s1, s2 = g.sum(-1, keepdim=True), (g * xhat).sum(-1, keepdim=True)
        dx = (g - (s1 + xhat * s2) / count) * (rstd * weight.float()[:, None])
        if ctx.bug != "dx_leaks_into_padding":
            dx = torch.where(keep, dx, 0.0)
        dw, db = (s.sum((0, 2)).to(weight.dtype) for s in (s2, s1))
        return dx.to(dy.dtype), None, dw, db, None, None


def _fused(x, mask, weight, bias, eps=1e-5, *, bug):
    return _Fused.apply(x, mask, weight, bias, eps, bug)


def _unpadded(x, mask, weight, bias, eps=1e-5, *, bug):
    """Gathers each sample's valid frames, normalises them densely and scatters them back."""
    w, b, out = weight.float()[:, None], bias.float()[:, None], []
    for sample, keep in zip(x.float(), mask, strict=False):
        index = torch.arange(int(keep.sum())) if bug == "assumes_right_padding" else keep.nonzero()[:, 0]
        frames = sample[:, index]
        if len(index):
            mean, var = two_pass(frames, tree_sum)
            frames = (frames - mean) / (var + eps).sqrt() * w + b
        out.append(torch.zeros_like(sample).index_copy(1, index, frames))
    return torch.stack(out).to(x.dtype)


def _weighted_welford(x, mask, weight, bias, eps=1e-5, *, bug):
    xf, keep = x.float(), mask[:, None].float()
    count = mean = m2 = torch.zeros(())
    for tile, on in zip(xf.split(128, -1), keep.split(128, -1), strict=False):
        n = on.sum(-1, keepdim=True)
        tile_mean = (tile * on).sum(-1, keepdim=True) / n.clamp(min=1)
        delta, share = tile_mean - mean, n / (count + n).clamp(min=1)
        m2 = m2 + ((tile - tile_mean) * on).square().sum(-1, keepdim=True) + delta.square() * (count * share)
        mean, count = mean + delta * share, count + n
    a = torch.rsqrt(m2 / (count if bug == "empty_sample" else count.clamp(min=1)) + eps)
    a = a * weight.float()[:, None]
    return (torch.addcmul(bias.float()[:, None] - mean * a, xf, a) * keep).to(x.dtype)


SOUND = {
    "lanes_manual_backward": variant(_fused),
    "unpadded_two_pass": variant(_unpadded),
    "weighted_welford": variant(_weighted_welford),
}
FAULTY = faults(
    ("padding_in_variance", _fused, ALL, "Padded frames, loaded as zero, each add mean^2 to the squares."),
    ("assumes_right_padding", _unpadded, ALL, "The mask is reduced to a length, which breaks left padding."),
    ("empty_sample", _weighted_welford, ALL, "A wholly padded sample divides by a zero count, giving NaN."),
    ("narrow_count", _fused, HALVES, "The count of valid frames is held in the input dtype."),
    ("dx_leaks_into_padding", _fused, ALL, "Backward only: dx is not masked, so padding gets a gradient."),
)
