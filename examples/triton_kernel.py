"""A Triton batch norm with a fault that many have: it takes the variance as E[x²] − E[x]². Forward only.

On a GPU:     bnaudit sweep --kernel examples/triton_kernel.py:batch_norm --preset quick
Without one:  add --interpret
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import bnaudit


@triton.autotune([triton.Config({"BLOCK": block}) for block in (2048, 512)], key=["n"])
@triton.jit
def normalise(x, y, weight, bias, means, variances, n, image, eps, BLOCK: tl.constexpr):
    channel, channels = tl.program_id(0), tl.num_programs(0)
    sums, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        values = tl.load(x + (j // image * channels + channel) * image + j % image, j < n, 0).to(tl.float32)
        sums += values
        squares += values * values
    mean = tl.sum(sums) / n
    variance = tl.maximum(tl.sum(squares) / n - mean * mean, 0)
    tl.store(means + channel, mean)
    tl.store(variances + channel, variance)
    scale = tl.load(weight + channel).to(tl.float32) * libdevice.rsqrt(variance + eps)
    shift = tl.load(bias + channel).to(tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        at = (j // image * channels + channel) * image + j % image
        tl.store(y + at, (tl.load(x + at, j < n).to(tl.float32) - mean) * scale + shift, j < n)


@bnaudit.kernel(device="cuda", forward_only=True, modes="train", requires="parameters", layouts="contiguous")
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    channels, n = x.shape[1], x.numel() // x.shape[1]
    y, (mean, variance) = torch.empty_like(x), x.new_empty((2, channels), dtype=torch.float32)
    normalise[(channels,)](x, y, weight, bias, mean, variance, n, n // len(x), eps)
    if running_mean is not None:
        running_mean.copy_(running_mean.float().lerp(mean, momentum))
        running_var.copy_(running_var.float().lerp(variance * n / max(n - 1, 1), momentum))
    return y
