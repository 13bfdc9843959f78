"""Sound layer, RMS, group and instance norms and faulty variants, called as in torch.nn.functional."""

import math

import torch
import torch.nn.functional as F


def row_sum(rows):
    return rows.sum(-1, keepdim=True)


class Norm:
    """One sound call. Data are fp32 rows of n elements, each normalised by its own statistics."""

    centred = True
    own_stats = True

    def __init__(self, x, row_shape, param_shape, weight, bias, eps):
        self.x, self.weight, self.bias, self.eps = x, weight, bias, eps
        self.row_shape, self.param_shape, self.n = row_shape, param_shape, row_shape[-1]

    def load(self, t):
        return t.reshape(self.row_shape).float().contiguous()

    def load_x(self):
        return self.load(self.x)

    def spread(self, param):
        """Lay a parameter out as the rows are."""
        return self.load(param.reshape(self.param_shape).expand(self.x.shape))

    def store(self, rows):
        return torch.empty_like(self.x).copy_(rows.reshape(self.x.shape))

    def moments(self, rows):
        mean = row_sum(rows) / self.n if self.centred else 0.0
        return mean, row_sum((rows - mean).square()) / self.n

    def inv_std(self, var):
        return (var + self.eps).rsqrt()

    def weighted(self, rows):
        return rows if self.weight is None else rows * self.spread(self.weight)

    def affine(self, xhat):
        return self.weighted(xhat) if self.bias is None else self.weighted(xhat) + self.spread(self.bias)

    def forward(self):
        rows = self.load_x()
        self.mean, var = self.moments(rows)
        self.rstd = self.inv_std(var)
        return self.store(self.affine((rows - self.mean) * self.rstd))

    def param_grad(self, terms, param):
        return terms.reshape(self.x.shape).sum_to_size(self.param_shape).reshape(param.shape).clone()

    def project(self, g, xhat):
        shift = row_sum(g) / self.n if self.centred else 0.0
        return g - shift - xhat * (row_sum(g * xhat) / self.n)

    def grad_input(self, dy, xhat):
        g = self.weighted(dy)
        return (self.project(g, xhat) if self.own_stats else g) * self.rstd

    def backward(self, dy, wanted):
        dy, xhat = self.load(dy), (self.load_x() - self.mean) * self.rstd
        return (
            self.store(self.grad_input(dy, xhat)) if wanted[0] else None,
            self.param_grad(dy * xhat, self.weight) if wanted[1] else None,
            self.param_grad(dy, self.bias) if wanted[2] else None,
        )


class LayerNorm(Norm):
    """A sound layer norm."""

    def __init__(self, x, normalized_shape, weight=None, bias=None, eps=1e-5):
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        super().__init__(x, (math.prod(x.shape[: -len(shape)]), math.prod(shape)), shape, weight, bias, eps)


class RmsNorm(LayerNorm):
    """A sound RMS norm."""

    centred = False

    def __init__(self, x, normalized_shape, weight=None, eps=None):
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        super().__init__(x, normalized_shape, weight, None, eps)


class GroupNorm(Norm):
    """A sound group norm."""

    def __init__(self, x, num_groups, weight=None, bias=None, eps=1e-5):
        row_shape = (len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
        super().__init__(x, row_shape, (x.shape[1], *[1] * (x.dim() - 2)), weight, bias, eps)


class InstanceNorm(GroupNorm):
    """A sound instance norm."""

    def __init__(
        self, x, running_mean=None, running_var=None, weight=None, bias=None,
        use_input_stats=True, momentum=0.1, eps=1e-5,
    ):  # fmt: skip
        super().__init__(x, x.shape[1], weight, bias, eps)
        self.running, self.momentum = (running_mean, running_var), momentum
        self.own_stats = use_input_stats or running_mean is None or running_var is None

    def pool(self, stat):
        return stat.mean(0)

    def moments(self, rows):
        if not self.own_stats:
            return [running.float().reshape(-1, 1).clone() for running in self.running]
        mean, var = super().moments(rows)
        for running, new in zip(self.running, (mean, var * (self.n / max(self.n - 1, 1))), strict=True):
            if running is not None and rows.numel():
                running.copy_((1 - self.momentum) * running + self.momentum * self.pool(new).flatten())
        return mean, var


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, call):
        ctx.call = call
        return call.forward()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return *ctx.call.backward(dy, ctx.needs_input_grad), None


def kernel(cls, name):
    def f(*args, **kwargs):
        call = cls(*args, **kwargs)
        return Apply.apply(call.x, call.weight, call.bias, call)

    f.__name__ = f.__qualname__ = name
    f.__doc__ = cls.__doc__
    return f


class LayerRowPitchIgnored(LayerNorm):
    """Rows with a unit inner stride are assumed to follow one another without gaps."""

    def load_x(self):
        x = self.x
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        gapped = x.stride(-1) == 1 and span > x.numel()
        return self.load(x.as_strided(self.row_shape, (self.n, 1)) if gapped else x)


class LayerParamGradsDropLastRows(LayerNorm):
    """With more than 16 rows, dweight and dbias take in only whole blocks of 16."""

    def param_grad(self, terms, param):
        kept = terms if len(terms) <= 16 else terms[: len(terms) // 16 * 16]
        return kept.sum(0).reshape(param.shape)


class LayerWideRowsRawMoments(LayerNorm):
    """Rows too wide for one 1024-element block take the variance as E[x^2] - E[x]^2."""

    def moments(self, rows):
        mean, var = super().moments(rows)
        if self.n > 1024:
            var = (row_sum(rows.square()) / self.n - mean.square()).clamp_min(0)
        return mean, var


class RmsRoundsBeforeWeight(RmsNorm):
    """xhat is rounded to x's dtype before the weight is applied, so y is rounded twice."""

    def affine(self, xhat):
        return super().affine(xhat.to(self.x.dtype).float())


class RmsDividesByPaddedWidth(RmsNorm):
    """The mean square is taken over the row width rounded up to a multiple of 8."""

    def moments(self, rows):
        return 0.0, F.pad(rows, (0, -self.n % 8)).square().mean(-1, keepdim=True)


class RmsFixedEpsAndLateWeight(RmsNorm):
    """eps is always 1e-6; dx applies the weight after the projection instead of before it."""

    def inv_std(self, var):
        return (var + 1e-6).rsqrt()

    def grad_input(self, dy, xhat):
        return self.weighted(self.project(dy, xhat)) * self.rstd


class GroupBiasIndexedWithinGroup(GroupNorm):
    """The bias is indexed by a channel's place in its group, so every group gets the first one's."""

    def affine(self, xhat):
        y = self.weighted(xhat)
        return y if self.bias is None else y + self.spread(self.bias)[:, :1]


class GroupSavedRstdRounded(GroupNorm):
    """1/std is kept for the backward pass in x's dtype."""

    def backward(self, dy, wanted):
        self.rstd = self.rstd.to(self.x.dtype).float()
        return super().backward(dy, wanted)


class GroupMergeOmitsChannelSpread(GroupNorm):
    """A group's variance is the average of its channels' variances, without the spread of their means."""

    def moments(self, rows):
        planes = rows.unflatten(2, (self.x.shape[1] // rows.shape[1], -1))
        var = (planes - planes.mean(3, keepdim=True)).square().mean((2, 3))
        return rows.mean(2, keepdim=True), var[..., None]


class InstanceUpdateLastSampleWins(InstanceNorm):
    """Every sample writes the running statistics, so only the last one's update survives."""

    def pool(self, stat):
        return stat[-1]


class InstanceIgnoresRunningStats(InstanceNorm):
    """With use_input_stats off, the running statistics are left alone but the input's are still used."""

    def moments(self, rows):
        if not self.own_stats:
            self.own_stats, self.running = True, (None, None)
        return super().moments(rows)


class InstanceViewRejectsStrides(InstanceNorm):
    """Samples and channels of x are merged with view(), which raises for layouts such as channels-last."""

    def load_x(self):
        return self.load(self.x.view(self.row_shape[0] * self.row_shape[1], *self.x.shape[2:]))


sound_layer_norm = kernel(LayerNorm, "sound_layer_norm")
sound_rms_norm = kernel(RmsNorm, "sound_rms_norm")
sound_group_norm = kernel(GroupNorm, "sound_group_norm")
sound_instance_norm = kernel(InstanceNorm, "sound_instance_norm")
layer_row_pitch_ignored = kernel(LayerRowPitchIgnored, "layer_row_pitch_ignored")
layer_param_grads_drop_last_rows = kernel(LayerParamGradsDropLastRows, "layer_param_grads_drop_last_rows")
layer_wide_rows_raw_moments = kernel(LayerWideRowsRawMoments, "layer_wide_rows_raw_moments")
rms_rounds_before_weight = kernel(RmsRoundsBeforeWeight, "rms_rounds_before_weight")
rms_divides_by_padded_width = kernel(RmsDividesByPaddedWidth, "rms_divides_by_padded_width")
rms_fixed_eps_and_late_weight = kernel(RmsFixedEpsAndLateWeight, "rms_fixed_eps_and_late_weight")
group_bias_indexed_within_group = kernel(GroupBiasIndexedWithinGroup, "group_bias_indexed_within_group")
group_saved_rstd_rounded = kernel(GroupSavedRstdRounded, "group_saved_rstd_rounded")
group_merge_omits_channel_spread = kernel(GroupMergeOmitsChannelSpread, "group_merge_omits_channel_spread")
instance_update_last_sample_wins = kernel(InstanceUpdateLastSampleWins, "instance_update_last_sample_wins")
instance_ignores_running_stats = kernel(InstanceIgnoresRunningStats, "instance_ignores_running_stats")
instance_view_rejects_strides = kernel(InstanceViewRejectsStrides, "instance_view_rejects_strides")
