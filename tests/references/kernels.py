"""Fused norms in plain PyTorch, each with kernels that have one known fault."""

import torch
import torch.nn.functional as F
from torch import nn


def rms(h, eps=1e-6):
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def normal(*shape, dtype=torch.bfloat16, seed=0, grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).requires_grad_(grad)


def gated(x, gate, weight, eps=1e-6):
    return (rms(x.float() * F.silu(gate.float()), eps) * weight).to(x.dtype)


def gated_example(dtype=torch.bfloat16, rows=16, width=96):
    shapes = (rows, width), (rows, width), (width,)
    return *(normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)), 1e-6


class Gated(torch.autograd.Function):
    """As a GPU kernel has it, with a backward pass by hand. `fault` plants one."""

    @staticmethod
    def forward(ctx, x, gate, weight, eps, fault):
        if fault == "strides":
            x = x.as_strided(x.shape, (x.shape[1], 1)) if x.t().is_contiguous() else x
        x32, g32 = x.float().contiguous(), gate.float().contiguous()
        sigmoid = 1 / (1 + torch.exp(-g32))
        h = x32 * g32 * sigmoid
        h = h.to(x.dtype).float() if fault == "rounding" else h
        rstd = (
            1 / ((h * h).sum(-1, keepdim=True) * (1 / h.shape[-1]) + (1e-6 if fault == "eps" else eps)).sqrt()
        )
        ctx.save_for_backward(x32, g32, sigmoid, h * rstd, rstd, weight)
        ctx.fault, ctx.dtype = fault, x.dtype
        y = (h * (rstd * weight.float())).to(x.dtype)
        if fault == "tail" and y.shape[-1] > 32:
            y[:, y.shape[-1] // 32 * 32 :] = 0
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gate, sigmoid, x_hat, rstd, weight = ctx.saved_tensors
        dy = dy.float().contiguous()
        g = dy * weight.float()
        dh = (g - x_hat * (g * x_hat).mean(-1, keepdim=True)) * rstd
        slope = sigmoid if ctx.fault == "dgate" else sigmoid + gate * sigmoid * (1 - sigmoid)
        dweight = (dy * x_hat).double().sum(0).to(weight.dtype)
        return (dh * gate * sigmoid).to(ctx.dtype), (dh * x * slope).to(ctx.dtype), dweight, None, None


def _gated_with(fault):
    return lambda x, gate, weight, eps=1e-6: Gated.apply(x, gate, weight, eps, fault)


gated_sound, gated_eps, gated_tail, gated_dgate, gated_rounding, gated_strides = map(
    _gated_with, ("", "eps", "tail", "dgate", "rounding", "strides")
)
_workspaces = {}


def gated_overlapping(x, gate, weight, eps=1e-6):
    """Each call of one shape returns the same memory."""
    y = gated_sound(x, gate, weight, eps)
    with torch.inference_mode(False):
        y.data = _workspaces.setdefault((y.shape, y.dtype), torch.empty(y.shape, dtype=y.dtype)).copy_(
            y.detach()
        )
    return y


def norm_gelu(x, weight, bias):
    return F.gelu(F.layer_norm(x.float(), weight.shape, weight.float(), bias.float())).to(x.dtype)


def norm_gelu_example():
    return tuple(normal(*shape, dtype=torch.float32, grad=False) for shape in ((4, 6, 40), (40,), (40,)))


def norm_gelu_one_pass(x, weight, bias):
    mean = x.float().mean(-1, keepdim=True)
    var = (x.float().square().mean(-1, keepdim=True) - mean * mean).clamp(min=0)
    return F.gelu((x - mean) * torch.rsqrt(var + 1e-5) * weight + bias).to(x.dtype)


def shifted(x, bias):
    return rms(x) + bias


class SumsSerially(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, bias):
        return y + bias

    @staticmethod
    def backward(ctx, dy):
        return dy, torch.from_numpy(dy.numpy().cumsum(0)[-1])


def shifted_serially(x, bias):
    return SumsSerially.apply(rms(x), bias)


def shifted_example():
    return normal(8, 4, dtype=torch.float32, grad=False), normal(4, dtype=torch.float32)


def int8_rows(x, weight, rounding=torch.round):
    y = rms(x.float()) * weight.float()
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return rounding(y / scale).clamp(-128, 127).to(torch.int8), scale


def int8_by_reciprocal(x, weight):
    y = x.float() * weight.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    largest = y.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return torch.floor(y * (127 / largest) + 0.5).to(torch.int8), largest * (1 / 127)


def int8_truncating(x, weight):
    return int8_rows(x, weight, torch.trunc)


def quantised_example():
    return normal(8, 256, grad=False), normal(256, seed=1, grad=False)


def add_norm_into(out, x, residual, weight, scale, saturates=True):
    """As vLLM has it: in place, with a static scale."""
    residual.add_(x)
    y = (rms(residual.float()) * weight / scale).round()
    out.copy_(y.clamp(-128, 127) if saturates else y.to(torch.int32))


def add_norm_wrapping(out, x, residual, weight, scale):
    add_norm_into(out, x, residual, weight, scale, saturates=False)


def add_norm_reference(out, x, residual, weight, scale):
    add_norm_into(out, x, residual, weight, scale)


def add_norm_example():
    x, residual = (normal(8, 64, seed=seed, grad=False) for seed in (0, 1))
    return torch.empty(8, 64, dtype=torch.int8), x, residual, torch.ones(64).bfloat16(), torch.tensor([0.01])


class NormReLU(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.relu(self.norm(x))


class FusedNormReLU(NormReLU):
    updates = True

    def forward(self, x):
        norm, count = self.norm, x.numel() // x.shape[1]
        var, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
        norm.num_batches_tracked += 1
        if self.updates and count:
            with torch.no_grad():
                norm.running_mean.copy_(0.9 * norm.running_mean.double() + 0.1 * mean)
                norm.running_var.copy_(0.9 * norm.running_var.double() + 0.1 * var * count / (count - 1))
        scale = norm.weight * torch.rsqrt(var + norm.eps)
        return (
            ((x - mean[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]).relu().to(x.dtype)
        )


norm_relu, fused_norm_relu, stalled_norm_relu = NormReLU(6), FusedNormReLU(6), FusedNormReLU(6)
stalled_norm_relu.updates = False


def image_example():
    return (normal(4, 6, 5, 5, dtype=torch.float32),)
