"""Residual add + Llama-style RMS norm (cast before the weight), returning (y, new residual)."""

import torch
from _common import (
    ALL,
    F16,
    F32,
    HALVES,
    cases,
    faults,
    lane_sum,
    next_pow2,
    rms_dx,
    rows,
    through,
    tree_sum,
    variant,
)

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, residual, weight, eps=1e-6):
    residual = x + residual
    hidden = residual.to(torch.float32)
    hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
    return weight * hidden.to(x.dtype), residual


def inputs(dtype):
    shapes = [(32, 1024), (19, 1001), (1024, 128), (8, 4096), (2, 17, 768), (24, 2048)]
    return [(d.act(*s), d.act(*s), d.gain(s[-1]), 1e-6) for d, s in cases(2, dtype, shapes)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps, bug):
        summed = (x.float() + residual.float()).to(x.dtype)
        h = summed.float()
        rstd = torch.rsqrt(lane_sum(h * h) / h.shape[-1] + eps)
        ctx.save_for_backward(summed, weight, rstd)
        ctx.bug = bug
        return (through(h * rstd, x.dtype) * weight.float()).to(x.dtype), summed

    @staticmethod
    def backward(ctx, dy, dsummed):
        summed, weight, rstd = ctx.saved_tensors
        dy, xhat = dy.float(), summed.float() * rstd
        dh = rms_dx(dy * weight.float(), xhat, rstd)
        if ctx.bug != "residual_grad_dropped":
            dh = dh + dsummed.float()
        acc_dtype = weight.dtype if ctx.bug == "narrow_dweight" else F32
        dw = lane_sum(rows(dy * through(xhat, summed.dtype)).T, 4, acc_dtype).squeeze(-1)
        return dh.to(summed.dtype), dh.to(summed.dtype), dw.to(weight.dtype), None, None


def _fused(x, residual, weight, eps=1e-6, *, bug):
    return _Fused.apply(x, residual, weight, eps, bug)


def _single_block(x, residual, weight, eps=1e-6, *, bug):
    """One power-of-two block a row; everything stays in fp32 until the two stores."""
    h = x.float() + residual.float()
    squares = h * h
    if bug == "half_square_overflow" and x.dtype == F16:
        squares = through(squares, F16)
    n = next_pow2(x.shape[-1]) if bug == "block_size_mean" else x.shape[-1]
    y = h * torch.rsqrt(tree_sum(squares) / n + eps) * weight.float()
    return y.to(x.dtype), (x.clone() if bug == "residual_before_add" else h.to(x.dtype))


def _row_blocks(x, residual, weight, eps=1e-6):
    h = through(x.float() + residual.float(), x.dtype)
    w, out = weight.float(), []
    for block in rows(h).split(64):
        ms = torch.einsum("rd,rd->r", block, block) * (1.0 / block.shape[-1])
        out.append(through(block / (ms + eps).sqrt()[:, None], x.dtype) * w)
    return torch.cat(out).view(x.shape).to(x.dtype), h.to(x.dtype)


SOUND = {
    "lanes_manual_backward": variant(_fused),
    "fp32_throughout": variant(_single_block),
    "row_blocks_dot": _row_blocks,
}
FAULTY = faults(
    ("residual_before_add", _single_block, ALL, "x is stored as the new residual, instead of x + residual."),
    ("block_size_mean", _single_block, ALL, "The mean divides by the power-of-two block, not by the width."),
    ("half_square_overflow", _single_block, (F16,), "The fp16 path squares in fp16, overflowing above 255."),
    ("residual_grad_dropped", _fused, ALL, "Backward only: the returned residual's gradient is ignored."),
    ("narrow_dweight", _fused, HALVES, "Backward only: dweight accumulates over rows in the weight's dtype."),
)
