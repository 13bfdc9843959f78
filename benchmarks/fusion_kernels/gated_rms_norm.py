"""SiLU-gated RMS norm with the gate before the norm: rms_norm(x * silu(z)) * weight."""

import torch
import torch.nn.functional as F
from _common import ALL, HALVES, cases, faults, rms_dx, rows, silu_grad, through, tiled_sum, tree_sum, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, z, weight, eps=1e-5):
    dtype = x.dtype
    h = x.float() * F.silu(z.float())
    rstd = 1 / torch.sqrt(h.square().mean(dim=-1, keepdim=True) + eps)
    return (h * rstd * weight.float()).to(dtype)


def inputs(dtype):
    shapes = [(64, 512), (37, 333), (1030, 96), (16, 2048), (2, 24, 768), (32, 1024)]
    return [(d.act(*s), d.normal(*s), d.gain(s[-1]), 1e-5) for d, s in cases(1, dtype, shapes)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, z, weight, eps, bug):
        gate = z.float() * torch.sigmoid(z.float())
        h = x.float() * (through(gate, x.dtype) if bug == "narrow_gate" else gate)
        if bug == "narrow_gate":
            h = through(h, x.dtype)
        ms = tiled_sum(h * h) / h.shape[-1]
        rstd = torch.rsqrt(ms + eps)
        ctx.save_for_backward(x, z, weight, h, rstd)
        ctx.bug = bug
        return (h * rstd * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, z, weight, h, rstd = ctx.saved_tensors
        dy, zf, xhat = dy.float(), z.float(), h * rstd
        dh = rms_dx(dy * weight.float(), xhat, rstd)
        slope = torch.sigmoid(zf) if ctx.bug == "silu_slope" else silu_grad(zf)
        blocks = rows(dy * xhat).split(16)
        if ctx.bug == "dweight_tail_rows":
            blocks = [b for b in blocks if len(b) == 16]
        dw = sum((b.sum(0) for b in blocks), torch.zeros(weight.shape))
        dx, dz = dh * F.silu(zf), dh * x.float() * slope
        return dx.to(x.dtype), dz.to(z.dtype), dw.to(weight.dtype), None, None


def _fused(x, z, weight, eps=1e-5, *, bug):
    return _Fused.apply(x, z, weight, eps, bug)


def _tree(x, z, weight, eps=1e-5, *, bug):
    xf, zf = x.float(), z.float()
    h = xf * zf * torch.sigmoid(zf)
    source = xf if bug == "gate_after_norm" else h
    ms = tree_sum(source * source) * (1.0 / x.shape[-1])
    rms = ms.sqrt() + eps if bug == "eps_outside_sqrt" else (ms + eps).sqrt()
    return (h * weight.float() / rms).to(x.dtype)


def _l2_form(x, z, weight, eps=1e-5):
    n, zf = x.shape[-1], z.float()
    h = x.float() * (zf / (1 + torch.exp2(-1.4426950408889634 * zf.clamp(min=-80.0))))
    energy = torch.linalg.vecdot(h, h).unsqueeze(-1)
    return (h * torch.rsqrt(energy + n * eps) * (weight.float() * n**0.5)).to(x.dtype)


SOUND = {"tiled_manual_backward": variant(_fused), "tree_divide": variant(_tree), "l2_form": _l2_form}
FAULTY = faults(
    ("gate_after_norm", _tree, ALL, "The RMS is that of the ungated x: the gate acts after the norm."),
    ("eps_outside_sqrt", _tree, ALL, "eps is added to the RMS instead of to the mean square."),
    ("narrow_gate", _fused, HALVES, "The gate and the gated product are rounded to the input dtype."),
    ("silu_slope", _fused, ALL, "Backward only: dz uses sigmoid(z) as the derivative of SiLU."),
    ("dweight_tail_rows", _fused, ALL, "Backward only: dweight skips the last, partial block of 16 rows."),
)
