"""RMS norm + dynamic symmetric per-row int8 quantisation, returning (q, scale)."""

import torch
from _common import ALL, HALVES, cases, faults, lane_sum, through, tiled_sum, tree_sum, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, weight, eps=1e-6):
    x = x.to(torch.float32)
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight.to(torch.float32)
    scale = y.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 127.0
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale


def inputs(dtype):
    shapes = [(64, 1024), (45, 571), (1200, 128), (8, 4096), (2, 16, 768), (32, 2048)]
    return [(d.act(*s), d.gain(s[-1]), 1e-6) for d, s in cases(8, dtype, shapes, grad=False)]


def _int8(t):
    return t.clamp(-128, 127).to(torch.int8)


def _three_sweeps(x, weight, eps=1e-6, *, bug):
    xf, n = x.float(), x.shape[-1]
    rstd = torch.rsqrt(tiled_sum(xf * xf) / n + eps)
    y = xf * (through(rstd, x.dtype) if bug == "narrow_rstd" else rstd) * weight.float()
    amax = torch.full_like(rstd, 1e-10)
    for i, tile in enumerate(y.split(128, -1)):
        if not (bug == "amax_skips_tail" and i and tile.shape[-1] < 128):
            amax = torch.maximum(amax, tile.abs().amax(-1, keepdim=True))
    return _int8(torch.round(y * (127.0 / amax))), amax * (1.0 / 127.0)


def _one_sweep(x, weight, eps=1e-6, *, bug):
    """Squares and the maximum of x * weight are reduced together; the RMS only enters the scale."""
    xf = x.float()
    xw = xf * weight.float()
    rms = (lane_sum(xf * xf) / x.shape[-1] + eps).sqrt()
    peak = (xw if bug == "max_without_abs" else xw.abs()).amax(-1, keepdim=True)
    step = torch.maximum(peak, 1e-10 * rms) / 127.0
    return _int8(torch.round(xw / step)), step / rms


def _magic_round(x, weight, eps=1e-6, *, bug):
    """Rounds to nearest even by adding and subtracting 1.5 * 2^23."""
    xf = x.float()
    y = xf / (tree_sum(xf * xf) * (1.0 / x.shape[-1]) + eps).sqrt() * weight.float()
    low, high = torch.aminmax(y, dim=-1, keepdim=True)
    scale = torch.maximum(-low, high).clamp(min=1e-10) / (128.0 if bug == "divide_by_128" else 127.0)
    t = y * scale.reciprocal()
    return _int8(t if bug == "truncating_cast" else (t + 12582912.0) - 12582912.0), scale


SOUND = {
    "three_sweeps": variant(_three_sweeps),
    "one_sweep": variant(_one_sweep),
    "magic_number_round": variant(_magic_round),
}
FAULTY = faults(
    ("truncating_cast", _magic_round, ALL, "The cast to int8 truncates towards zero instead of rounding."),
    ("divide_by_128", _magic_round, ALL, "The scale is amax / 128, so positive peaks are clipped."),
    ("max_without_abs", _one_sweep, ALL, "The row maximum ignores the sign, so negative peaks are clipped."),
    ("amax_skips_tail", _three_sweeps, ALL, "The amax loop misses the last, partial tile of 128 columns."),
    ("narrow_rstd", _three_sweeps, HALVES, "1 / rms is rounded to the input dtype before it is applied."),
)
