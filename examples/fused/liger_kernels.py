"""Liger's fused Triton kernels, each beside the PyTorch code that it replaces.

On a GPU:     bnaudit sweep --kernel examples/fused/liger_kernels.py:add_rms_norm --preset quick
Without one:  add --interpret

In Liger 0.8.7 the first two pass. The modulated norm raises on an empty batch, and it multiplies dy
by its scale and its weight in fp16, which overflows under a large loss scale.
"""

import os

import torch
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.modulated_rms_norm import LigerModulatedRMSNormFunction
from liger_kernel.ops.poly_norm import LigerPolyNormFunction

import bnaudit

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.float16, requires_grad=True)


def rms(h, eps):
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def add_rms_norm_reference(x, residual, weight, eps):
    """As in Llama, which rounds the sum, and the normalised value before the weight."""
    total = x + residual
    return weight * rms(total.float(), eps).to(x.dtype), total


@bnaudit.kernel(
    reference=add_rms_norm_reference, example=lambda: (normal(8, 96), normal(8, 96), normal(96), 1e-6)
)
def add_rms_norm(x, residual, weight, eps):
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps, 0.0, "llama", False)


def poly_norm_reference(x, coefficients, constant, eps):
    h, (cubic, square, linear) = x.float(), coefficients.float()
    return (cubic * rms(h**3, eps) + square * rms(h**2, eps) + linear * rms(h, eps) + constant.float()).to(
        x.dtype
    )


@bnaudit.kernel(reference=poly_norm_reference, example=lambda: (normal(8, 96), normal(3), normal(), 1e-6))
def poly_norm(x, coefficients, constant, eps):
    return LigerPolyNormFunction.apply(x, coefficients, constant, eps, False)


def modulated_rms_norm_reference(x, weight, scale, shift, eps):
    """As in a diffusion transformer, with a scale and a shift for each sample."""
    return weight * rms(x.float(), eps).to(x.dtype) * (1 + scale) + shift


def modulated_example():
    return normal(2, 6, 96), normal(96), normal(2, 1, 96), normal(2, 1, 96), 1e-6


@bnaudit.kernel(reference=modulated_rms_norm_reference, example=modulated_example)
def modulated_rms_norm(x, weight, scale, shift, eps):
    return LigerModulatedRMSNormFunction.apply(x, weight, scale, shift, eps, 0.0, "llama", False)
