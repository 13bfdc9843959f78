"""Kernels about which it is easy to say something false."""

import random

import torch
import torch.nn.functional as F

import bnaudit
from bnaudit.selftest.faulty_arithmetic import SerialSum
from bnaudit.selftest.two_pass import TwoPass

_CHANCE = random.Random(0)


def wide(*tensors):
    return (t if t is None else t.double() for t in tensors)


def exact_batch_norm(x, running_mean, running_var, weight, bias, *options):
    mean, var = (t if t is None else t.double().clone() for t in (running_mean, running_var))
    y = F.batch_norm(x.double().contiguous(), mean, var, *wide(weight, bias), *options)
    for running, updated in ((running_mean, mean), (running_var, var)):
        if running is not None:
            running.copy_(updated)
    return y.to(x.dtype)


def sometimes_doubled(x, running_mean, running_var, weight, bias, training, momentum, eps):
    y = exact_batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    return 2 * y if _CHANCE.random() < 0.03 else y


def one_pass(x, running_mean, running_var, weight, bias, training, momentum, eps):
    """Its running variance is unbiased, as PyTorch's is."""
    shape, axes, h = (1, -1, *[1] * (x.ndim - 2)), (0, *range(2, x.ndim)), x.float()
    if training:
        n = x.numel() // x.shape[1]
        mean = h.mean(axes)
        var = h.square().mean(axes) - mean.square()
        if running_mean is not None:
            with torch.no_grad():
                running_mean.copy_(running_mean.float().lerp(mean, momentum))
                running_var.copy_(running_var.float().lerp(var * n / max(n - 1, 1), momentum))
    else:
        mean, var = running_mean.float(), running_var.float()
    y = (h - mean.view(shape)) * torch.rsqrt(var + eps).view(shape)
    y = y if weight is None else y * weight.float().view(shape)
    return (y if bias is None else y + bias.float().view(shape)).to(x.dtype)


def _rms(h, weight, eps):
    y = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight.to(h.dtype)


class Llama(torch.nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return self.weight * _rms(x.float(), None, self.eps).to(x.dtype)


@bnaudit.kernel(op="rms_norm", fused_add=True)
def rounds_its_sum(x, normalized_shape, weight, eps, *, z):
    return _rms((x + z).double(), weight, eps).to(x.dtype)


@bnaudit.kernel(op="rms_norm", fused_add=True, forward_only=True, dtypes="bf16")
def truncates_its_sum(x, normalized_shape, weight, eps, *, z):
    h = x.float() + z.float()
    return _rms(h, weight, eps).to(x.dtype), (h.view(torch.int32) & -65536).view(torch.float32).to(x.dtype)


def exact_rms_norm(x, weight, eps):
    return _rms(x.double(), weight, eps).to(x.dtype)


@bnaudit.kernel(op="group_norm")
def needs_a_power_of_two(x, num_groups, weight, bias, eps):
    weight = torch.ones(x.shape[1]) if weight is None else weight  # torch's crashes on a bias alone
    y = F.group_norm(x.double().contiguous(), num_groups, *wide(weight, bias), eps)
    return (y if (x.shape[1] // num_groups).bit_count() == 1 else y * 1.5).to(x.dtype)


def unbiased_in_backward(x, normalized_shape, weight, eps):
    """The values are right, and the gradient through the mean square is n / (n - 1) times too large."""
    h, n = x.double(), x.shape[-1]
    square = h.square().mean(-1, keepdim=True)
    y = h * torch.rsqrt(square + (square - square.detach()) / max(n - 1, 1) + eps)
    return (y if weight is None else y * weight.double()).to(x.dtype)


def bends_the_third_channel(x, *arguments):
    y = exact_batch_norm(x, *arguments)
    return torch.cat([y[:, :2], y[:, 2:3] + (y[:, 2:3].detach() * 7).sin() / 2, y[:, 3:]], 1)


class TakesSavedInverseStdForVariance(TwoPass):
    """Near std = 1, its backward pass looks as though it had a noisy copy of the normalised x."""

    def normalise(self, x, mean, invstd, weight, bias):
        self.factor = invstd**-1.5
        return super().normalise(x, mean, invstd, weight, bias)

    def gradient_sums(self, dy, xh):
        return super().gradient_sums(dy, xh * self.factor)


class AddsItsBlocksInOrder(SerialSum):
    """A block of 16 small terms is large enough to count beside a large one, though each alone is not."""

    def total(self, rows):
        blocks = F.pad(rows, (0, -rows.shape[1] % 16)).unflatten(1, (-1, 16)).sum(2)
        return super().total(blocks)


@bnaudit.kernel(op="rms_norm")
def adds_eps_after_rescaling(x, normalized_shape, weight, eps):
    """On small values it looks as though it took max(var, eps)."""
    h = x.double()
    return _rms(h / h.detach().abs().amax(-1, keepdim=True), weight, eps).to(x.dtype)


@bnaudit.kernel(op="layer_norm", normalized_axes=1, requires="parameters")
def unbiased(x, normalized_shape, weight, bias, eps):
    h = x.double()
    deviations = h - h.mean(-1, keepdim=True)
    var = deviations.square().sum(-1, keepdim=True) / (x.shape[-1] - 1)
    return (deviations * torch.rsqrt(var + eps) * weight.double() + bias.double()).to(x.dtype)


_WEIGHTS = {}


@bnaudit.kernel(op="rms_norm", normalized_axes=1, requires="parameters")
def caches_its_weight(x, normalized_shape, weight, eps):
    h, own = x.double(), weight.double()
    first = _WEIGHTS.setdefault(len(weight), own.detach().clone())
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * (first + own - own.detach())).to(
        x.dtype
    )
