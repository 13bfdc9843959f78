"""Reductions, number formats and seeded test data shared by the emulated kernels."""

import inspect

import torch
import torch.nn.functional as F

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
ALL, HALVES = (F32, F16, BF16), (F16, BF16)
REGIMES = ("plain", "odd", "small", "large", "offset", "outlier")


def round_up(n, multiple):
    return -(-n // multiple) * multiple


def next_pow2(n):
    return 1 << (n - 1).bit_length()


def pad_to(t, width):
    return F.pad(t, (0, width - t.shape[-1]))


def tiled_sum(t, tile=256):
    """Sum of the last axis (kept), one tile after another."""
    return sum(part.sum(-1, keepdim=True) for part in t.split(tile, -1))


def tree_sum(t):
    """Sum of the last axis (kept), by repeated halving."""
    t = pad_to(t, next_pow2(t.shape[-1]))
    while t.shape[-1] > 1:
        low, high = t.chunk(2, -1)
        t = low + high
    return t


def lane_sum(t, lanes=64, acc_dtype=F32):
    """Sum of the last axis (kept): each lane accumulates a strided slice, then the lanes are reduced."""
    acc = 0.0
    for part in pad_to(t, round_up(t.shape[-1], lanes)).split(lanes, -1):
        acc = (acc + part).to(acc_dtype).float()
    return tree_sum(acc)


def welford(t, tile=128, between_tiles=True):
    """Mean and biased variance of the last axis (kept), merging per-tile moments."""
    count, mean, m2 = 0, 0.0, 0.0
    for part in t.split(tile, -1):
        n = part.shape[-1]
        part_mean = part.mean(-1, keepdim=True)
        delta = part_mean - mean
        m2 = m2 + (part - part_mean).square().sum(-1, keepdim=True)
        if count and between_tiles:
            m2 = m2 + delta.square() * (count * n / (count + n))
        count += n
        mean = mean + delta * (n / count)
    return mean, m2 / count


def two_pass(t, total=tiled_sum):
    """Mean and biased variance of the last axis (kept): the mean first, then centred squares."""
    mean = total(t) / t.shape[-1]
    return mean, total((t - mean).square()) / t.shape[-1]


def rms_dx(g, xhat, rstd):
    return (g - xhat * (g * xhat).mean(-1, keepdim=True)) * rstd


def norm_dx(g, xhat, rstd):
    return (g - g.mean(-1, keepdim=True) - xhat * (g * xhat).mean(-1, keepdim=True)) * rstd


def silu_grad(z):
    sig = torch.sigmoid(z)
    return sig * (1 + z * (1 - sig))


def rows(t):
    return t.reshape(-1, t.shape[-1])


def through(t, dtype):
    """An fp32 value after a trip through storage of the given dtype."""
    return t.to(dtype).float()


def to_fp8(t):
    return t.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def soft_fp8(t, rounding=torch.round):
    """Saturating e4m3 conversion in software, as on hardware without the instruction."""
    t = t.clamp(-FP8_MAX, FP8_MAX)
    step = torch.ldexp(torch.ones_like(t), (torch.frexp(t).exponent - 4).clamp(min=-9))
    return (rounding(t / step) * step).to(FP8)


def variant(kernel, bug=None):
    """The kernel with its `bug` switch fixed, so that it has the reference's signature."""

    def run(*args, **kwargs):
        return kernel(*args, bug=bug, **kwargs)

    signature = inspect.signature(kernel)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[:-1])
    run._kernel = kernel
    return run


def faults(*entries):
    """A FAULTY table from (name, kernel, dtypes, sentence) entries."""
    return {name: (variant(kernel, name), dtypes, text) for name, kernel, dtypes, text in entries}


class Draw:
    """Seeded tensors for one test case."""

    def __init__(self, seed, regime, dtype, grad):
        self.gen = torch.Generator().manual_seed(seed)
        self.regime, self.dtype, self.grad = regime, dtype, grad

    def raw(self, *shape):
        return torch.randn(shape, generator=self.gen)

    def leaf(self, t, dtype=None):
        return t.to(dtype or self.dtype).requires_grad_(self.grad)

    def normal(self, *shape, mean=0.0, std=1.0, dtype=None):
        return self.leaf(mean + std * self.raw(*shape), dtype)

    def gain(self, n, dtype=None):
        return self.normal(n, mean=1.0, std=0.3, dtype=dtype)

    def values(self, *shape, offset=30.0):
        """fp32 activations in this case's regime."""
        t = self.raw(*shape)
        if self.regime == "small":
            t *= 2e-3
        elif self.regime == "large":
            t *= 200.0
        elif self.regime == "offset":
            t += offset
        elif self.regime == "outlier":
            where = torch.randint(t.numel(), (3,), generator=self.gen)
            t.view(-1)[where] = torch.tensor([900.0, -2500.0, 150.0])
        return t

    def act(self, *shape, offset=30.0):
        return self.leaf(self.values(*shape, offset=offset))


def cases(seed, dtype, shapes, grad=True):
    """One (Draw, shape) pair for each regime."""
    pairs = zip(REGIMES, shapes, strict=True)
    return [(Draw(100 * seed + i, regime, dtype, grad), shape) for i, (regime, shape) in enumerate(pairs)]
