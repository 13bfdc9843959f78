"""RMS norm + dynamic fp8 e4m3 quantisation in groups along each row, returning (q, scales)."""

import torch
import torch.nn.functional as F
from _common import ALL, FP8, FP8_MAX, cases, faults, lane_sum, soft_fp8, to_fp8, tree_sum, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, weight, group_size=128, eps=1e-6):
    info = torch.finfo(torch.float8_e4m3fn)
    y = F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)
    groups = y.reshape(x.shape[0], -1, group_size).float()
    scales = groups.abs().amax(dim=-1).clamp(min=1e-10) / info.max
    q = (groups / scales.unsqueeze(-1)).clamp(info.min, info.max).to(torch.float8_e4m3fn)
    return q.reshape(x.shape), scales


def inputs(dtype):
    shapes = [(32, 1024, 128), (23, 448, 64), (700, 256, 128), (8, 4096, 128), (17, 768, 64), (24, 2048, 128)]
    out = []
    for d, (n, width, group) in cases(9, dtype, shapes, grad=False):
        x = d.act(n, width)
        if d.regime == "odd":
            x[-2:] = 0  # padding tokens
        out.append((x, d.gain(width), group, 1e-6))
    return out


def _reciprocal(x, weight, group_size=128, eps=1e-6, *, bug):
    xf = x.float()
    y = (xf * torch.rsqrt(lane_sum(xf * xf) / x.shape[-1] + eps) * weight.float()).to(x.dtype).float()
    groups = y.unflatten(-1, (-1, group_size))
    amax = groups.abs().amax(-1)
    if bug != "no_amax_floor":
        amax = amax.clamp(min=1e-10)
    limit = 240.0 if bug == "fnuz_limit" else FP8_MAX
    return to_fp8(groups * (limit / amax)[..., None]).flatten(1), amax * (1.0 / limit)


def _group_partials(x, weight, group_size=128, eps=1e-6, *, bug):
    """Each group sums its own squares; the normalised values stay in fp32 registers."""
    groups = x.float().unflatten(-1, (-1, group_size))
    ms = tree_sum(groups * groups).sum(1, keepdim=True) / x.shape[-1]
    y = groups * weight.float().view(-1, group_size) * torch.rsqrt(ms + eps)
    scales = y.abs().amax(-1).clamp(min=1e-10) / FP8_MAX
    q = to_fp8(y / scales[..., None]).flatten(1)
    return q, (scales.T.reshape(scales.shape) if bug == "column_major_scales" else scales)


def _software_convert(x, weight, group_size=128, eps=1e-6, *, bug):
    xf = x.float()
    rms = (torch.linalg.vecdot(xf, xf)[:, None] / x.shape[-1] + eps).sqrt()
    q, scales, amax = torch.empty(x.shape, dtype=FP8), [], torch.full_like(rms, 1e-10)
    for start in range(0, x.shape[-1], group_size):
        cols = slice(start, start + group_size)
        y = (xf[:, cols] / rms * weight[cols].float()).to(x.dtype).float()
        if bug != "amax_not_reset":
            amax = torch.full_like(rms, 1e-10)
        amax = torch.maximum(amax, y.abs().amax(-1, keepdim=True))
        scales.append(amax / FP8_MAX)
        t = y / scales[-1]
        if bug == "flush_subnormals":
            t = torch.where(t.abs() < 2.0**-6, 0.0, t)
        q[:, cols] = soft_fp8(t)
    return q, torch.cat(scales, -1)


SOUND = {
    "lanes_reciprocal": variant(_reciprocal),
    "group_partials_fp32": variant(_group_partials),
    "software_convert": variant(_software_convert),
}
FAULTY = faults(
    ("column_major_scales", _group_partials, ALL, "Scales are written column-major into a row-major buffer."),
    ("fnuz_limit", _reciprocal, ALL, "Groups are scaled to 240, the e4m3fnuz maximum, instead of 448."),
    ("no_amax_floor", _reciprocal, ALL, "amax has no floor, so an all-zero group becomes NaN."),
    ("amax_not_reset", _software_convert, ALL, "The running amax carries over from one group to the next."),
    ("flush_subnormals", _software_convert, ALL, "The conversion flushes e4m3 subnormals to zero."),
)
