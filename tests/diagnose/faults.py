"""Faults that real kernels have had, and that once got a wrong cause. Each changes a sound kernel."""

import torch
from torch.nn.functional import batch_norm

from bnaudit.selftest import catalogue
from bnaudit.selftest.faulty_arithmetic import OnePassVariance
from bnaudit.selftest.faulty_logic import MomentumWeightsOld
from bnaudit.selftest.two_pass import TwoPass

SOUND = catalogue.SOUND["two_pass"]


class AllInStorageFormat(TwoPass):
    """As MLX has it: no step is widened."""

    def widen(self, tensor):
        return tensor.to(self.storage)

    def mean(self, x):
        return x.mean(1, keepdim=True)

    def variance(self, x, mean):
        return self.mean((x - mean) ** 2)


class BesselInFp16(TwoPass):
    def unbiased(self, var, n):
        count = torch.tensor(float(n)).half()
        return var * (count / (count - 1)).float()


class ReciprocalCountInFp16(TwoPass):
    def mean(self, x):
        return self.total(x) * torch.tensor(1 / x.shape[1]).half().float()

    def variance(self, x, mean):
        return self.mean((x - mean) ** 2)


class MergeLacksMeans(TwoPass):
    def variance(self, x, mean):
        return sum(self.total((b - self.mean(b)) ** 2) for b in x.split(2048, 1)) / x.shape[1]


class MergeMisweighsMeans(TwoPass):
    """No formula of ours has this one, so it takes the experiment on order."""

    def variance(self, x, mean):
        within = MergeLacksMeans.variance(self, x, mean)
        return within + (super().variance(x, mean) - within) / 3


class MergeWeighsShortBlockFully(TwoPass):
    def variance(self, x, mean):
        blocks = x.split(2048, 1)
        between = sum((self.mean(b) - mean) ** 2 for b in blocks) * 2048 / x.shape[1]
        return MergeLacksMeans.variance(self, x, mean) + between


class FoldedGradient(TwoPass):
    def normalise(self, x, mean, invstd, weight, bias):
        self.kept = x, mean, invstd, weight * invstd
        return super().normalise(x, mean, invstd, weight, bias)

    def gradient_sums(self, dy, xh):
        self.dy = dy
        return super().gradient_sums(dy, xh)

    def gain(self, weight, invstd):
        return 1 if self.training else weight * invstd

    def through_statistics(self, xh, dbias, dweight):
        (x, mean, invstd, a), n = self.kept, xh.shape[1]
        b = -a * invstd * dweight / n
        dx = self.stored(a) * self.dy + self.stored(b) * x + self.stored(-b * mean - a * dbias / n)
        return self.dy - dx if self.training else 0.0


class SkipsZeros(TwoPass):
    def variance(self, x, mean):
        return self.mean((x - mean) ** 2 * (x != 0))


class NormalisedFromY(TwoPass):
    def normalise(self, x, mean, invstd, weight, bias):
        y = super().normalise(x, mean, invstd, weight, bias)
        self.xh = (self.stored(y) - bias) / weight
        return y

    def gradient_sums(self, dy, xh):
        return super().gradient_sums(dy, self.xh)

    def through_statistics(self, xh, dbias, dweight):
        return super().through_statistics(self.xh, dbias, dweight)


class QuantisedNormalised(NormalisedFromY):
    """No formula of ours has this one either."""

    def normalise(self, x, mean, invstd, weight, bias):
        self.xh = ((x - mean) * invstd * 100).round() / 100
        return TwoPass.normalise(self, x, mean, invstd, weight, bias)


class AbsoluteWeight(TwoPass):
    def forward(self, x, running_mean, running_var, momentum, eps):
        self.eps = eps
        return super().forward(x, running_mean, running_var, momentum, eps)

    def normalise(self, x, mean, invstd, weight, bias):
        return super().normalise(x, mean, invstd, weight.abs() + self.eps, bias)

    def gain(self, weight, invstd):
        return (weight.abs() + self.eps) * invstd


class BackwardCountLacksAxis(TwoPass):
    def through_statistics(self, xh, dbias, dweight):
        return super().through_statistics(xh, dbias, dweight) * (self.shape[4] if len(self.shape) == 5 else 1)


class SerialInStorageFormat(TwoPass):
    def gradient_sums(self, dy, xh):
        terms = (rows.numpy().astype("float16") for rows in (dy, dy * xh))
        return tuple(torch.from_numpy(rows.cumsum(1)[:, -1:]).float() for rows in terms)


class FewPartialSumsInFp16(TwoPass):
    """Its dbias alone, from two or three blocks."""

    def gradient_sums(self, dy, xh):
        dbias, dweight = super().gradient_sums(dy, xh)
        if dy.shape[1] > 512:
            dbias = sum(self.total(part).half() for part in dy.chunk(-(-dy.shape[1] // 512), 1)).float()
        return dbias, dweight


class ParametersOfFirstBlock(TwoPass):
    def normalise(self, x, mean, invstd, weight, bias):
        return super().normalise(x, mean, invstd, weight[torch.arange(len(x)) % 64], bias)


class TwoFaults(OnePassVariance, MomentumWeightsOld):
    pass


class FastPathDropsEps(TwoPass):
    def inverse_std(self, var, eps, n):
        return super().inverse_std(var, eps * (2 if self.shape[1] % 8 == 0 and n >= 4096 else 1), n)


class BiasSharesRunningMean(TwoPass):
    """As when an optimiser merges two buffers of zeros."""

    def normalise(self, x, mean, invstd, weight, bias):
        return super().normalise(x, mean, invstd, weight, bias + 0.1 * mean * self.training)


def _with_statistics_of(source, x, running_mean, running_var, weight, bias, training, momentum, eps):
    """A float64 batch norm in autograd, whose statistics come from `source`: a row for each channel."""
    if not (training and x.numel()):
        return SOUND(x, running_mean, running_var, weight, bias, training, momentum, eps)
    each, n = (-1, *[1] * (x.ndim - 2)), x.numel() // x.shape[1]
    wide = x.double()
    var, mean = torch.var_mean(source(wide), 1, correction=0)
    if running_mean is not None:
        for running, batch in ((running_mean, mean), (running_var, var * n / max(n - 1, 1))):
            running.copy_(running.double().lerp(batch.detach(), momentum))
    y = (wide - mean.view(each)) * (var.view(each) + eps).rsqrt()
    y = y if weight is None else y * weight.view(each)
    return (y if bias is None else y + bias.view(each)).to(x.dtype)


def _rows(x):
    return x.transpose(0, 1).reshape(x.shape[1], -1)


def statistics_of_one_launch(x, *arguments):
    """Just past 2**17 values, its dx looks as though 1/n were held in fp16."""
    return _with_statistics_of(lambda wide: _rows(wide)[:, : 1 << 17], x, *arguments)


def statistics_ignore_row_stride(x, *arguments):
    read = x.detach()
    if x.ndim == 4 and x.stride(3) == 1 and x.stride(2) > x.shape[3]:
        read = read.as_strided(x.shape, (*x.stride()[:2], x.shape[3], 1))
    return _with_statistics_of(lambda wide: _rows(read + (wide - wide.detach())), x, *arguments)


def ignores_row_stride_and_declines_contiguous(x, *arguments):
    if x.is_contiguous():
        raise NotImplementedError("contiguous x")
    return statistics_ignore_row_stride(x, *arguments)


def statistics_of_first_samples(x, *arguments):
    """Its dx is far off where all samples are equal, as they are under a stride of 0."""
    return _with_statistics_of(lambda wide: _rows(wide[:1024]), x, *arguments)


def channels_last_tail_takes_first_biases(x, running_mean, running_var, weight, bias, *arguments):
    if bias is not None and x.ndim == 4 and x.stride(1) == 1:
        body = len(bias) // 8 * 8
        bias = torch.cat([bias[:body], bias[: len(bias) - body]])
    return SOUND(x, running_mean, running_var, weight, bias, *arguments)


def bends_y(*arguments):
    y = SOUND(*arguments)
    return y + (y.detach() * 7).sin() / 2 if y.ndim == 4 else y


def torch_in_eval(x, running_mean, running_var, weight, bias, training, momentum, eps):
    """Its own training has the biased running variance."""
    kernel = catalogue.FAULTY["biased_running_variance"] if training else batch_norm
    return kernel(x, running_mean, running_var, weight, bias, training, momentum, eps)


def widens_in_eval(x, *arguments):
    y = SOUND(x, *arguments)
    return y if arguments[4] else y.float()


def loses_sign_at_batch_3(x, running_mean, running_var, weight, *arguments):
    weight = weight.abs() if len(x) == 3 and weight is not None else weight
    return SOUND(x, running_mean, running_var, weight, *arguments)


def doubles_in_inference(x, *arguments):
    y = SOUND(x, *arguments)
    return y if arguments[4] or torch.is_grad_enabled() else 2 * y
