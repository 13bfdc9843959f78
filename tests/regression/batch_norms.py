"""A sound batch norm and faulty variants, all called as torch.nn.functional.batch_norm is."""

import math

import torch
import torch.nn.functional as F


def column(v):
    return None if v is None else v.float().reshape(-1, 1)


def row_sum(rows):
    return rows.sum(1, keepdim=True)


def tiled(rows, size):
    """(C, n) -> (C, tiles, size), padded with zeros."""
    return F.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))


def tile_moments(rows, size):
    """The count, mean and sum of squared deviations of each tile."""
    tiles, mask = tiled(rows, size), tiled(torch.ones_like(rows[:1]), size)
    counts = mask.sum(2)
    means = tiles.sum(2) / counts
    return counts, means, ((tiles - means[..., None]) * mask).square().sum(2)


class BatchNorm:
    """One sound call. Data are fp32 rows of shape (C, n); per-channel values are (C, 1) columns."""

    def __init__(self, x, running_mean, running_var, weight, bias, training, momentum, eps):
        self.x, self.running_mean, self.running_var = x, running_mean, running_var
        self.weight, self.bias = column(weight), column(bias)
        self.training = training or running_mean is None or running_var is None
        self.momentum, self.eps = momentum, eps
        self.plane = math.prod(x.shape[2:])
        self.n = x.shape[0] * self.plane

    def load(self, t):
        return t.transpose(0, 1).reshape(t.shape[1], self.n).float().contiguous()

    def load_x(self):
        return self.load(self.x)

    def load_dy(self, dy):
        return self.load(dy)

    def store(self, rows):
        shape = self.x.shape
        return torch.empty_like(self.x).copy_(rows.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1))

    def store_y(self, rows):
        return self.store(rows)

    def total(self, rows):
        return row_sum(rows)

    def moments(self, rows):
        mean = self.total(rows) / self.n
        return mean, self.total((rows - mean).square()) / self.n

    def inv_std(self, var):
        return (var + self.eps).rsqrt()

    def affine(self, xhat):
        y = xhat if self.weight is None else xhat * self.weight
        return y if self.bias is None else y + self.bias

    def normalise(self, rows):
        return self.affine((rows - self.mean) * self.rstd)

    def unbiased(self, var):
        return var * (self.n / max(self.n - 1, 1))

    def blend(self, old, new):
        return (1 - self.momentum) * old + self.momentum * new

    def update(self, mean, var):
        for running, new in ((self.running_mean, mean), (self.running_var, self.unbiased(var))):
            if running is not None and self.n:
                running.copy_(self.blend(running, new.flatten()))

    def forward(self):
        rows = self.load_x()
        if self.training:
            self.mean, var = self.moments(rows)
            self.update(self.mean, var)
        else:
            self.mean, var = column(self.running_mean).clone(), column(self.running_var)
        self.rstd = self.inv_std(var)
        return self.store_y(self.normalise(rows))

    def saved_xhat(self):
        return (self.load_x() - self.mean) * self.rstd

    def grad_sums(self, dy, xhat):
        return row_sum(dy), row_sum(dy * xhat)

    def param_grads(self, dy, xhat, sums):
        """Return (dbias, dweight)."""
        return sums

    def project(self, dy, xhat, sum_dy, sum_dy_xhat):
        return dy - sum_dy / self.n - xhat * (sum_dy_xhat / self.n)

    def dx_scale(self):
        return self.rstd if self.weight is None else self.rstd * self.weight

    def grad_input(self, dy, xhat, sums):
        return (self.project(dy, xhat, *sums) if self.training else dy) * self.dx_scale()

    def backward(self, dy):
        dy, xhat = self.load_dy(dy), self.saved_xhat()
        sums = self.grad_sums(dy, xhat)
        dbias, dweight = self.param_grads(dy, xhat, sums)
        return self.store(self.grad_input(dy, xhat, sums)), dweight.flatten(), dbias.flatten()


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, call):
        ctx.call = call
        return call.forward()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        wanted = ctx.call.wanted = ctx.needs_input_grad[:3]
        return *(g if want else None for g, want in zip(ctx.call.backward(dy), wanted, strict=True)), None


def kernel(cls, name):
    def f(x, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
        call = cls(x, running_mean, running_var, weight, bias, training, momentum, eps)
        return Apply.apply(x, weight, bias, call)

    f.__name__ = f.__qualname__ = name
    f.__doc__ = cls.__doc__
    return f


class ChannelsLastRawMoments(BatchNorm):
    """The path for a unit channel stride takes the variance as E[x^2] - E[x]^2."""

    def moments(self, rows):
        mean, var = super().moments(rows)
        if self.x.stride(1) == 1:
            var = (row_sum(rows.square()) / self.n - mean.square()).clamp_min(0)
        return mean, var


class SingleAccumulator(BatchNorm):
    """Each channel's statistics are summed one element after another in a single fp32 register."""

    def total(self, rows):
        channel = torch.arange(len(rows)).repeat_interleave(self.n)
        return column(rows.new_zeros(len(rows)).index_add_(0, channel, rows.flatten()))


class TileSumsInInputDtype(BatchNorm):
    """The sums of 128-element tiles pass through a workspace of x's dtype."""

    def total(self, rows):
        return row_sum(tiled(rows, 128).sum(2).to(self.x.dtype).float())


class MergeOmitsMeanShift(BatchNorm):
    """Merging 2048-element tiles leaves out the spread between the tiles' means."""

    def moments(self, rows):
        return row_sum(rows) / self.n, row_sum(tile_moments(rows, 2048)[2]) / self.n


class MergeIgnoresTileCounts(BatchNorm):
    """Tiles of 512 elements are merged with equal weights even when the last one is short."""

    def moments(self, rows):
        counts, means, m2 = tile_moments(rows, 512)
        mean = means.mean(1, keepdim=True)
        return mean, (m2 / counts + (means - mean).square()).mean(1, keepdim=True)


class MaskedLanesInVariance(BatchNorm):
    """Masked lanes of the last 32-wide block load zero and each add mean^2 to the squared deviations."""

    def moments(self, rows):
        mean = row_sum(rows) / self.n
        return mean, row_sum((tiled(rows, 32).flatten(1) - mean).square()) / self.n


class PlaneTailSkipped(BatchNorm):
    """Planes of 64 elements or more are summed four at a time, with no loop for the remainder."""

    def total(self, rows):
        if self.plane >= 64:
            rows = rows * (torch.arange(self.n) % self.plane < self.plane // 4 * 4)
        return row_sum(rows)


class SquaresInInputDtype(BatchNorm):
    """Deviations are squared into x's dtype, so fp16 overflows beyond 256 and loses tiny squares."""

    def moments(self, rows):
        mean = row_sum(rows) / self.n
        return mean, row_sum((rows - mean).square().to(self.x.dtype).float()) / self.n


class ThreadSplitLosesRemainder(BatchNorm):
    """From 4096 elements on each thread sums n // threads of them, and none takes the rest."""

    def total(self, rows):
        threads = torch.get_num_threads() if self.n >= 4096 else 1
        return row_sum(rows[:, : self.n // threads * threads])


class EvalEpsOutsideRoot(BatchNorm):
    """The inference path divides by sqrt(var) + eps."""

    def inv_std(self, var):
        return super().inv_std(var) if self.training else 1 / (var.sqrt() + self.eps)


class EvalFoldedConstantsRounded(BatchNorm):
    """The inference path folds everything into a scale and a shift held in x's dtype."""

    def normalise(self, rows):
        if self.training:
            return super().normalise(rows)
        scale, shift = self.dx_scale(), self.affine(-self.mean * self.rstd)
        return rows * scale.to(self.x.dtype).float() + shift.to(self.x.dtype).float()


class BiasNeedsWeight(BatchNorm):
    """The whole affine step is skipped when there is no weight, even if there is a bias."""

    def affine(self, xhat):
        return xhat if self.weight is None else super().affine(xhat)


class StoreTruncates(BatchNorm):
    """y is converted to 16 bits by rounding towards zero."""

    def store_y(self, rows):
        y = rows.to(self.x.dtype)
        return self.store(torch.where(y.float().abs() > rows.abs(), y.nextafter(torch.zeros_like(y)), y))


class BiasTableWraps(BatchNorm):
    """The bias is staged in a 128-entry table that is never refilled for later channels."""

    def affine(self, xhat):
        if self.bias is not None:
            self.bias = self.bias[torch.arange(len(xhat)) % 128]
        return super().affine(xhat)


class PointerAlignedDown(BatchNorm):
    """The address of a contiguous x is rounded down to 16 bytes for vector loads."""

    def load_x(self):
        x, offset = self.x, self.x.storage_offset()
        if x.is_contiguous():
            x = x.as_strided(x.shape, x.stride(), offset - offset % (16 // x.element_size()))
        return self.load(x)


class BesselUsesBatchSize(BatchNorm):
    """The running variance is corrected by N / (N - 1), leaving out the spatial extent."""

    def unbiased(self, var):
        return var * (len(self.x) / max(len(self.x) - 1, 1))


class RunningVarKeepsEps(BatchNorm):
    """The running variance is recovered from 1/std without taking eps off again."""

    def update(self, mean, var):
        super().update(mean, var + self.eps)


class ZeroMomentumMeansDefault(BatchNorm):
    """A momentum of zero is taken for a missing one and replaced by 0.1."""

    def blend(self, old, new):
        self.momentum = self.momentum or 0.1
        return super().blend(old, new)


class BesselUnguarded(BatchNorm):
    """The running variance divides by n - 1 even when n is 1."""

    def unbiased(self, var):
        return var * self.n / (self.n - 1)


class SavedMeanInInputDtype(BatchNorm):
    """The batch mean is kept for the backward pass in x's dtype."""

    def saved_xhat(self):
        mean = self.mean.to(self.x.dtype).float() if self.training else self.mean
        return (self.load_x() - mean) * self.rstd


class XhatRecoveredFromOutput(BatchNorm):
    """The backward pass rebuilds xhat by undoing the affine step on the rounded y."""

    def saved_xhat(self):
        y = self.normalise(self.load_x()).to(self.x.dtype).float()
        y = y if self.bias is None else y - self.bias
        return y if self.weight is None else y / torch.where(self.weight == 0, 1e-12, self.weight)


class DyReadWithInputLayout(BatchNorm):
    """dy is assumed to be laid out in memory as x is."""

    def load_dy(self, dy):
        return self.load(dy.clone().as_strided(dy.shape, torch.empty_like(self.x).stride()))


class BackwardGridCapped(BatchNorm):
    """The backward reduction launches at most 48 blocks of 256 elements and has no grid-stride loop."""

    def grad_sums(self, dy, xhat):
        return super().grad_sums(dy[:, : 48 * 256], xhat[:, : 48 * 256])


class FrozenWeightSkipsSum(BatchNorm):
    """sum(dy * xhat) is computed only when dweight is wanted, although dx needs it too."""

    def grad_sums(self, dy, xhat):
        sum_dy, sum_dy_xhat = super().grad_sums(dy, xhat)
        return sum_dy, sum_dy_xhat if self.wanted[1] else torch.zeros_like(sum_dy)


class EvalUsesTrainingDx(BatchNorm):
    """dx has the batch-statistics terms taken off in inference too."""

    def grad_input(self, dy, xhat, sums):
        return self.project(dy, xhat, *sums) * self.dx_scale()


class DxCountOmitsDepth(BatchNorm):
    """dx divides its sums by N * H * W, leaving out the depth of a rank-5 input."""

    def project(self, dy, xhat, sum_dy, sum_dy_xhat):
        n = len(self.x) * math.prod(self.x.shape[2:][-2:])
        return dy - sum_dy / n - xhat * (sum_dy_xhat / n)


class BackwardOverwritesDy(BatchNorm):
    """A contiguous dy is used as the buffer for dx."""

    def backward(self, dy):
        grads = super().backward(dy)
        if self.wanted[0] and dy.is_contiguous():
            dy.data.copy_(grads[0])
        return grads


class EvalOutputStaysFloat(BatchNorm):
    """The inference path for rank-2 input returns fp32 without casting back."""

    def store_y(self, rows):
        return rows.t().clone() if self.x.dim() == 2 and not self.training else self.store(rows)


class SwappedMomentumAndHalfAtomics(BatchNorm):
    """Momentum weights the old value; dbias is added up from up to 32 blocks in x's dtype."""

    def blend(self, old, new):
        return super().blend(new, old)

    def param_grads(self, dy, xhat, sums):
        dbias = torch.zeros_like(sums[0], dtype=self.x.dtype)
        for block in dy.chunk(32, 1):
            dbias += row_sum(block).to(dbias.dtype)
        return dbias.float(), sums[1]


class UnbiasedStdAndEvalDxUnweighted(BatchNorm):
    """Training normalises with the unbiased variance; in inference dx is not multiplied by the weight."""

    def inv_std(self, var):
        return super().inv_std(self.unbiased(var) if self.training else var)

    def dx_scale(self):
        return super().dx_scale() if self.training else self.rstd


class RoundedUpdateAndDxFlushed(BatchNorm):
    """The running update is rounded to x's dtype; subnormal values of dx are flushed to zero."""

    def blend(self, old, new):
        return super().blend(old, new).to(self.x.dtype)

    def grad_input(self, dy, xhat, sums):
        dx = super().grad_input(dy, xhat, sums)
        return dx.masked_fill(dx.abs() < torch.finfo(self.x.dtype).tiny, 0)


class EpsAsFloorAndRecomputeUpdates(BatchNorm):
    """eps is a floor under the variance; recomputing statistics in backward repeats the running update."""

    def inv_std(self, var):
        return var.clamp_min(self.eps).rsqrt()

    def saved_xhat(self):
        if self.training:
            self.update(*self.moments(self.load_x()))
        return super().saved_xhat()


sound_batch_norm = kernel(BatchNorm, "sound_batch_norm")
channels_last_raw_moments = kernel(ChannelsLastRawMoments, "channels_last_raw_moments")
single_accumulator = kernel(SingleAccumulator, "single_accumulator")
tile_sums_in_input_dtype = kernel(TileSumsInInputDtype, "tile_sums_in_input_dtype")
merge_omits_mean_shift = kernel(MergeOmitsMeanShift, "merge_omits_mean_shift")
merge_ignores_tile_counts = kernel(MergeIgnoresTileCounts, "merge_ignores_tile_counts")
masked_lanes_in_variance = kernel(MaskedLanesInVariance, "masked_lanes_in_variance")
plane_tail_skipped = kernel(PlaneTailSkipped, "plane_tail_skipped")
squares_in_input_dtype = kernel(SquaresInInputDtype, "squares_in_input_dtype")
thread_split_loses_remainder = kernel(ThreadSplitLosesRemainder, "thread_split_loses_remainder")
eval_eps_outside_root = kernel(EvalEpsOutsideRoot, "eval_eps_outside_root")
eval_folded_constants_rounded = kernel(EvalFoldedConstantsRounded, "eval_folded_constants_rounded")
bias_needs_weight = kernel(BiasNeedsWeight, "bias_needs_weight")
store_truncates = kernel(StoreTruncates, "store_truncates")
bias_table_wraps = kernel(BiasTableWraps, "bias_table_wraps")
pointer_aligned_down = kernel(PointerAlignedDown, "pointer_aligned_down")
bessel_uses_batch_size = kernel(BesselUsesBatchSize, "bessel_uses_batch_size")
running_var_keeps_eps = kernel(RunningVarKeepsEps, "running_var_keeps_eps")
zero_momentum_means_default = kernel(ZeroMomentumMeansDefault, "zero_momentum_means_default")
bessel_unguarded = kernel(BesselUnguarded, "bessel_unguarded")
saved_mean_in_input_dtype = kernel(SavedMeanInInputDtype, "saved_mean_in_input_dtype")
xhat_recovered_from_output = kernel(XhatRecoveredFromOutput, "xhat_recovered_from_output")
dy_read_with_input_layout = kernel(DyReadWithInputLayout, "dy_read_with_input_layout")
backward_grid_capped = kernel(BackwardGridCapped, "backward_grid_capped")
frozen_weight_skips_sum = kernel(FrozenWeightSkipsSum, "frozen_weight_skips_sum")
eval_uses_training_dx = kernel(EvalUsesTrainingDx, "eval_uses_training_dx")
dx_count_omits_depth = kernel(DxCountOmitsDepth, "dx_count_omits_depth")
backward_overwrites_dy = kernel(BackwardOverwritesDy, "backward_overwrites_dy")
eval_output_stays_float = kernel(EvalOutputStaysFloat, "eval_output_stays_float")
swapped_momentum_and_half_atomics = kernel(SwappedMomentumAndHalfAtomics, "swapped_momentum_and_half_atomics")
unbiased_std_and_eval_dx_unweighted = kernel(
    UnbiasedStdAndEvalDxUnweighted, "unbiased_std_and_eval_dx_unweighted"
)
rounded_update_and_dx_flushed = kernel(RoundedUpdateAndDxFlushed, "rounded_update_and_dx_flushed")
eps_as_floor_and_recompute_updates = kernel(
    EpsAsFloorAndRecomputeUpdates, "eps_as_floor_and_recompute_updates"
)
