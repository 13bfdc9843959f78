"""The self-test's steps, put together as layer, RMS, group and instance norm. So its faults carry over."""

import copy
import math
import random

import torch

import bnaudit
from bnaudit.selftest import faulty_arithmetic as arithmetic
from bnaudit.selftest import faulty_logic as logic
from bnaudit.selftest import sound
from bnaudit.selftest.two_pass import TwoPass

OTHER_OPS = ("layer_norm", "rms_norm", "group_norm", "instance_norm")


class ByRows(TwoPass):
    """x is seen as (samples, groups, parameters in a group, values that share a parameter)."""

    def layer_norm(self, x, normalized_shape, weight, bias, eps):
        return self.over_last_axes(x, normalized_shape, weight, bias, eps)

    def rms_norm(self, x, normalized_shape, weight, eps):
        return self.over_last_axes(x, normalized_shape, weight, None, eps, is_centred=False)

    def over_last_axes(self, x, sizes, weight, bias, eps, is_centred=True):
        sizes = sizes or x.shape[-1:]
        rows, weight, bias = (t if t is None else t.flatten(-len(sizes)) for t in (x, weight, bias))
        y = self.run(rows, (-1, 1, rows.shape[-1], 1), weight, bias, eps, is_centred)
        return y.unflatten(-1, sizes) if sizes[1:] else y

    def group_norm(self, x, num_groups, weight, bias, eps):
        return self.run(x, (len(x), num_groups, x.shape[1] // num_groups, -1), weight, bias, eps)

    def instance_norm(self, x, running_mean, running_var, weight, bias, training, momentum, eps):
        if training and math.prod(x.shape[2:]) == 1:
            raise ValueError("one value per channel has no variance")
        running = running_mean, running_var, momentum
        return self.run(x, (*x.shape[:2], 1, -1), weight, bias, eps, training=training, running=running)

    def run(self, x, view, weight, bias, eps, is_centred=True, training=True, running=(None, None, 0)):
        if not x.numel():
            return x * sum(vector.sum() for vector in (weight, bias, x) if vector is not None).to(x.dtype)
        self.storage, self.shape, self.view = x.dtype, x.shape, x.reshape(view).shape
        self.is_centred, self.training = is_centred, training
        return _Differentiated.apply(self, x, weight, bias, *running, eps)

    def rows(self, tensor):
        return self.widen(tensor.reshape(self.view[0] * self.view[1], -1).contiguous())

    def spread(self, vector):
        """A parameter for each value of each row."""
        _, groups, members, _ = self.view
        return self.column(vector).reshape(groups, members, 1).expand(self.view).flatten(2).flatten(0, 1)

    def by_parameter(self, rows):
        return rows.reshape(self.view).flatten(1, 2).transpose(0, 1).flatten(1).contiguous()

    def statistics(self, x):
        mean = self.mean(x) * self.is_centred
        return mean, self.variance(x, mean)

    def forward(self, x, running_mean, running_var, momentum, eps):
        samples, n = self.view[0], x.shape[1]
        if self.training:
            mean, var = self.statistics(x)
        else:
            mean, var = (self.column(vector).repeat(samples, 1) for vector in (running_mean, running_var))
        if self.training and running_mean is not None:
            for running, each in ((running_mean, mean), (running_var, self.unbiased(var, n))):
                self.update(running, each.reshape(samples, -1).T.contiguous().mean(1, True), momentum)
        if not self.is_centred:
            mean, var = torch.zeros_like(mean), var + mean**2
        return mean, self.inverse_std(var, eps, n)

    def saved(self, mean, invstd):
        return mean, invstd

    def sums_for_dx(self, g, xh, wanted):
        return self.total(g) * self.is_centred, self.total(g * xh)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, steps, x, weight, bias, *rest):
        rows = steps.rows(x)
        mean, invstd = steps.forward(rows, *rest)
        gain = torch.ones_like(mean) if weight is None else steps.spread(weight)
        shift = torch.zeros_like(mean) if bias is None else steps.spread(bias)
        ctx.kept = copy.copy(steps), x, rows, *steps.saved(mean, invstd), gain
        return steps.output(steps.normalise(rows, mean, invstd, gain, shift)).reshape(x.shape).clone()

    @staticmethod
    def backward(ctx, dy):
        steps, x, rows, mean, invstd, weight = ctx.kept
        dy, xh, wanted = steps.gradient_rows(dy, x), (rows - mean) * invstd, ctx.needs_input_grad[2:4]
        dbias, dweight = steps.gradient_sums(steps.by_parameter(dy), steps.by_parameter(xh))
        g = dy * steps.gain(weight, 1)
        dx = (g - steps.through_statistics(xh, *steps.sums_for_dx(g, xh, wanted))) * invstd
        parameters = (each[:, 0] if w else None for each, w in zip((dweight, dbias), wanted, strict=True))
        return None, dx.to(x.dtype).reshape(x.shape), *parameters, None, None, None, None


class MergeLacksMeans(TwoPass):
    cause = "faulty_merge"

    def variance(self, x, mean):
        return sum(self.total((part - self.mean(part)) ** 2) for part in x.split(256, 1)) / x.shape[1]


class CountsPadding(TwoPass):
    cause = "wrong_count"

    def variance(self, x, mean):
        return self.total((x - mean) ** 2) / (1 << (x.shape[1] - 1).bit_length())


class SavesInStorageFormat(TwoPass):
    cause, dtypes = "degraded_saved_value", arithmetic.HALVES

    def saved(self, mean, invstd):
        return self.stored(mean), self.stored(invstd)


class AbsoluteWeight(TwoPass):
    cause = "parameter_handling"

    def normalise(self, x, mean, invstd, weight, bias):
        return super().normalise(x, mean, invstd, weight.abs(), bias)


class TakesGradientAsContiguous(TwoPass):
    cause = "stride_handling"

    def gradient_rows(self, dy, x):
        return self.rows(dy.movedim(1, -1) if dy.movedim(1, -1).is_contiguous() else dy)


class ReadsFromStartOfStorage(TwoPass):
    cause = "storage_offset"

    def rows(self, tensor):
        return super().rows(
            tensor.as_strided(tensor.shape, tensor.stride(), 0) if tensor.is_contiguous() else tensor
        )


class LosesAThreadsShare(TwoPass):
    cause = "thread_dependence"

    def inverse_std(self, var, eps, n):
        uneven = 1 + torch.arange(len(var))[:, None] % 3 * (torch.get_num_threads() > 1)
        return super().inverse_std(var * uneven, eps, n)


class SkipsSumsOfFrozenParameters(TwoPass):
    cause = "partial_request"

    def sums_for_dx(self, g, xh, wanted):
        is_frozen = self.has_weight and not wanted[0]
        return tuple(each * (not is_frozen) for each in super().sums_for_dx(g, xh, wanted))

    def run(self, x, view, weight, *arguments, **keywords):
        self.has_weight = weight is not None
        return super().run(x, view, weight, *arguments, **keywords)


class Races(TwoPass):
    cause = "nondeterminism"
    chance = random.Random(0)

    def variance(self, x, mean):
        return super().variance(x, mean) * (1 + 3 * (self.chance.random() < 0.2))


class ReturnsFloat64(TwoPass):
    cause = "output_format"

    def output(self, rows):
        return rows.double() if rows.shape[1] % 2 == 0 else super().output(rows)


class FailsOnEvenRows(TwoPass):
    cause = "crash"

    def rows(self, tensor):
        if (rows := super().rows(tensor)).shape[1] % 2 == 0:
            raise IndexError("past the end")
        return rows


SOUND = (TwoPass, sound.CorrectedTwoPass, sound.Welford, sound.ScaleAndShift, sound.InFloat64)
FAULTY = (
    arithmetic.OnePassVariance,
    arithmetic.SerialSum,
    arithmetic.InverseStdInStorageFormat,
    arithmetic.BackwardSumsInStorageFormat,
    arithmetic.TruncatedOutput,
    arithmetic.SaturatedVariance,
    logic.EpsOutsideRoot,
    logic.NormalisesUnbiased,
    logic.FixedMomentum,
    logic.DroppedTail,
    logic.BackwardLacksVarianceTerm,
    logic.OverwritesGradient,
    MergeLacksMeans,
    CountsPadding,
    SavesInStorageFormat,
    AbsoluteWeight,
    TakesGradientAsContiguous,
    ReadsFromStartOfStorage,
    LosesAThreadsShare,
    SkipsSumsOfFrozenParameters,
    Races,
    ReturnsFloat64,
    FailsOnEvenRows,
)


def kernel(op, *kinds, **declared):
    steps = type(kinds[0].__name__, (*(kind for kind in kinds if kind is not TwoPass), ByRows), {})()
    return bnaudit.kernel(getattr(steps, op), **{"name": steps.__name__, "op": op, **declared})
