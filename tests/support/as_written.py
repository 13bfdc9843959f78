"""Kernels as their authors would write them, with and without the declarations that they need."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import bnaudit


def _statistics(x, running_mean, running_var, training):
    """In float64, over all axes but the last."""
    axes = tuple(range(x.ndim - 1))
    pair = (x.mean(axes), x.var(axes)) if training else (running_mean, running_var)
    return (t.astype("f8") for t in pair)


def nhwc_numpy(x, running_mean, running_var, weight, bias, training, momentum, eps):
    wide, n = x.astype("f8"), x.size // x.shape[-1]
    mean, var = _statistics(wide, running_mean, running_var, training)
    if training and running_mean is not None:
        running_mean[:] = (1 - momentum) * running_mean.astype("f8") + momentum * mean
        running_var[:] = (1 - momentum) * running_var.astype("f8") + momentum * var * n / max(n - 1, 1)
    y = (wide - mean) / np.sqrt(var + eps)
    y = y if weight is None else y * weight.astype("f8")
    return (y if bias is None else y + bias.astype("f8")).astype(x.dtype)


def nchw_numpy(x, *others):
    return np.moveaxis(nhwc_numpy(np.moveaxis(x, 1, -1), *others), -1, 1)


def nhwc_gradients(grad_output, x, gamma, running_mean, running_var, training, eps):
    dy, wide, axes = grad_output.astype("f8"), x.astype("f8"), tuple(range(x.ndim - 1))
    mean, var = _statistics(wide, running_mean, running_var, training)
    normalised = (wide - mean) / np.sqrt(var + eps)
    rest = dy - dy.mean(axes) - normalised * (dy * normalised).mean(axes) if training else dy
    dx = rest / np.sqrt(var + eps) * (1 if gamma is None else gamma.astype("f8"))
    sums = ((dy * normalised).sum(axes), dy.sum(axes))
    return dx.astype(x.dtype), *sums


def _doubled_dbias(dy, x, rm, rv, w, b, training, momentum, eps):
    dx, dweight, dbias = nhwc_gradients(dy, x, w, rm, rv, training, eps)
    return dx, dweight, dbias + dbias


numpy_pair = bnaudit.kernel(nhwc_numpy, arrays="numpy", backward=nhwc_gradients, channel_axis=-1)
faulty_pair = bnaudit.kernel(
    nhwc_numpy, arrays="numpy", backward=_doubled_dbias, channel_axis=-1, name="faulty"
)


def exact(x, running_mean, running_var, weight, bias, training, momentum, eps):
    wide = [t if t is None else t.double().contiguous() for t in (x, running_mean, running_var, weight, bias)]
    y = F.batch_norm(*wide, training, momentum, eps)
    if training and running_mean is not None:
        running_mean.copy_(wide[1]), running_var.copy_(wide[2])
    return y.to(x.dtype)


class Exact(nn.BatchNorm2d):
    def forward(self, x):
        self._check_input_dim(x)
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        return exact(x, *vectors, self.training, self.momentum, self.eps)


class Exact3d(Exact):
    _check_input_dim = nn.BatchNorm3d._check_input_dim


class Frozen(nn.Module):
    """As detectors have it: buffers alone, a fixed eps, and a broadcast that suits only rank 4."""

    def __init__(self, n, off=0.0):
        super().__init__()
        self.off = off
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(n))

    def forward(self, x):
        weight, bias, mean, var = (t.double().reshape(1, -1, 1, 1) for t in self.buffers())
        return ((x - mean) * weight * (var + 1e-5 + self.off).rsqrt() + bias).to(x.dtype)


off_frozen = partial(Frozen, off=0.01)


@bnaudit.kernel(ranks=4)
class Textbook(nn.Module):
    """Other names, other shapes, and statistics that are plain attributes and get replaced."""

    def __init__(self, channels, epsilon=1e-5, momentum=0.1):
        super(Textbook, self).__init__()  # noqa: UP008
        self.gamma, self.beta = (nn.Parameter(torch.ones(1, channels, 1, 1)) for _ in range(2))
        self.moving_mean, self.moving_var = torch.zeros(1, channels, 1, 1), torch.ones(1, channels, 1, 1)
        self.options = momentum, epsilon

    def forward(self, x):
        mean, var = self.moving_mean.flatten().clone(), self.moving_var.flatten().clone()
        y = exact(x, mean, var, self.gamma.flatten(), self.beta.flatten(), self.training, *self.options)
        self.moving_mean, self.moving_var = mean.view(1, -1, 1, 1), var.view(1, -1, 1, 1)
        return y
