"""In-place add + RMS norm + static-scale fp8 e4m3: updates `residual`, writes `out` and returns None."""

import torch
from _common import (
    ALL,
    FP8,
    FP8_MAX,
    cases,
    faults,
    lane_sum,
    soft_fp8,
    through,
    tiled_sum,
    to_fp8,
    tree_sum,
    variant,
)

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, residual, weight, scale, out, eps=1e-6):
    h = x.float() + residual.float()
    residual.copy_(h.to(x.dtype))
    h = h * torch.rsqrt(h.pow(2).mean(dim=-1, keepdim=True) + eps)
    y = h.to(x.dtype) * weight
    out.copy_((y.float() / scale).clamp(-448.0, 448.0).to(torch.float8_e4m3fn))


def inputs(dtype):
    shapes = [(32, 1024), (21, 515), (700, 128), (8, 4096), (16, 768), (24, 2048)]
    scales = [0.021, 0.05, 0.017, 0.11, 0.0093, 0.03]
    return [
        (d.act(*s), d.act(*s), d.gain(s[-1]), torch.tensor([scale]), torch.zeros(s, dtype=FP8), 1e-6)
        for (d, s), scale in zip(cases(10, dtype, shapes, grad=False), scales, strict=False)
    ]


def _two_sweeps(x, residual, weight, scale, out, eps=1e-6, *, bug):
    """Keeps the reference's roundings, recomputing the sum in the second sweep."""
    h = x.float() + residual.float()
    rstd = torch.rsqrt(tiled_sum(h * h) / x.shape[-1] + eps)
    if bug == "residual_added_twice":
        residual.copy_(h)
    y = through(through((x.float() + residual.float()) * rstd, x.dtype) * weight.float(), x.dtype)
    residual.copy_(h)
    t = y * scale.reciprocal()
    if bug == "no_saturation":
        t = torch.where(t.abs() > FP8_MAX + 16, torch.nan, t)
    out.copy_(to_fp8(t))


def _folded_scale(x, residual, weight, scale, out, eps=1e-6, *, bug):
    """Folds 1 / scale into the weight and stays in fp32 until the stores."""
    h = x.float() + residual.float()
    if bug != "residual_not_stored":
        residual.copy_(h)
    t = h * torch.rsqrt(lane_sum(h * h) * (1.0 / x.shape[-1]) + eps) * (weight.float() / scale)
    width = x.shape[-1] // 8 * 8 if bug == "vector_tail_unwritten" else x.shape[-1]
    out[:, :width] = to_fp8(t[:, :width])


def _row_blocks(x, residual, weight, scale, out, eps=1e-6, *, bug):
    for xb, rb, ob in zip(x.split(32), residual.split(32), out.split(32), strict=False):
        h = xb.float() + rb.float()
        rb.copy_(h)
        y = through(h / (tree_sum(h * h) / x.shape[-1] + eps).sqrt(), x.dtype) * weight.float()
        ob.copy_(soft_fp8(y / scale, torch.trunc if bug == "round_towards_zero" else torch.round))


SOUND = {
    "two_sweeps": variant(_two_sweeps),
    "folded_scale": variant(_folded_scale),
    "row_blocks_software_convert": variant(_row_blocks),
}
FAULTY = faults(
    ("residual_added_twice", _two_sweeps, ALL, "The second sweep adds x to the already updated residual."),
    ("no_saturation", _two_sweeps, ALL, "The conversion does not saturate: out-of-range values become NaN."),
    ("residual_not_stored", _folded_scale, ALL, "The sum is never written back to the residual."),
    ("vector_tail_unwritten", _folded_scale, ALL, "Columns after the last full vector of 8 are not written."),
    ("round_towards_zero", _row_blocks, ALL, "The fp8 conversion truncates instead of rounding to nearest."),
)
