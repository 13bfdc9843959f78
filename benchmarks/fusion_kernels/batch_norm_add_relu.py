"""Training batch norm + residual + ReLU on NCHW; the fp32 running statistics are updated in place."""

import torch
import torch.nn.functional as F
from _common import ALL, F32, HALVES, cases, faults, lane_sum, norm_dx, tree_sum, two_pass, variant, welford

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, residual, weight, bias, running_mean, running_var, momentum=0.1, eps=1e-5):
    out = F.batch_norm(x.float(), running_mean, running_var, weight, bias, True, momentum, eps)
    return F.relu(out + residual).to(x.dtype)


def inputs(dtype):
    shapes = [(8, 16, 14, 14), (3, 7, 5, 9), (128, 8, 8, 8), (2, 32, 4, 4), (16, 6, 20, 20), (4, 24, 10, 10)]
    out = []
    for d, s in cases(7, dtype, shapes):
        c = s[1]
        out.append(
            (
                d.act(*s),
                d.normal(*s),
                d.gain(c, F32),
                d.normal(c, std=0.3, dtype=F32),
                0.2 * d.raw(c),
                torch.exp(0.3 * d.raw(c)),
                0.1,
                1e-5,
            )
        )
    return out


def _by_channel(t):
    return t.float().transpose(0, 1).reshape(t.shape[1], -1)


def _to_nchw(t, like):
    return t.reshape(like.transpose(0, 1).shape).transpose(0, 1).contiguous().to(like.dtype)


@torch.no_grad()
def _track(running_mean, running_var, mean, var, n, momentum, bug=None):
    if bug == "momentum_convention":
        momentum = 1 - momentum
    running_mean.lerp_(mean.flatten(), momentum)
    running_var.lerp_(var.flatten() * (1 if bug == "biased_running_var" else n / (n - 1)), momentum)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, bias, running_mean, running_var, momentum, eps, bug):
        xc = _by_channel(x)
        mean, var = welford(xc, 512)
        _track(running_mean, running_var, mean, var, xc.shape[1], momentum, bug)
        rstd = torch.rsqrt(var + eps)
        normed = (xc - mean) * rstd * weight[:, None] + bias[:, None]
        u = normed + _by_channel(residual)
        ctx.save_for_backward(x, weight, mean, rstd, (normed if bug == "mask_before_add" else u) > 0)
        ctx.bug = bug
        return _to_nchw(u.clamp(min=0), x)

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd, active = ctx.saved_tensors
        du, xhat = _by_channel(dy) * active, (_by_channel(x) - mean) * rstd
        dx = du * rstd if ctx.bug == "eval_mode_dx" else norm_dx(du, xhat, rstd)
        grads = _to_nchw(dx * weight[:, None], x), _to_nchw(du, x), (du * xhat).sum(1), du.sum(1)
        return *grads, None, None, None, None, None


def _fused(x, residual, weight, bias, running_mean, running_var, momentum=0.1, eps=1e-5, *, bug):
    return _Fused.apply(x, residual, weight, bias, running_mean, running_var, momentum, eps, bug)


def _scale_shift(x, residual, weight, bias, running_mean, running_var, momentum=0.1, eps=1e-5, *, bug):
    xc = _by_channel(x)
    n = xc.shape[1]
    mean = lane_sum(xc, 128, x.dtype if bug == "narrow_mean_accumulator" else F32) / n
    var = lane_sum((xc - mean).square(), 128) / n
    _track(running_mean, running_var, mean, var, n, momentum, bug)
    a = weight[:, None] * torch.rsqrt(var + eps)
    return _to_nchw(torch.relu(xc * a + (bias[:, None] - mean * a) + _by_channel(residual)), x)


def _per_image(x, residual, weight, bias, running_mean, running_var, momentum=0.1, eps=1e-5):
    """Moments of each image, then combined over the batch as a synchronised batch norm does."""
    xf = x.float().flatten(2)
    image_mean, image_var = two_pass(xf, tree_sum)
    mean = image_mean.mean(0)
    var = (image_var + (image_mean - mean).square()).mean(0)
    _track(running_mean, running_var, mean, var, xf[:, 0].numel(), momentum)
    u = (xf - mean) / (var + eps).sqrt() * weight[:, None] + (bias[:, None] + residual.float().flatten(2))
    return torch.relu(u).view(x.shape).to(x.dtype)


SOUND = {
    "welford_manual_backward": variant(_fused),
    "lanes_scale_shift": variant(_scale_shift),
    "per_image_moments": _per_image,
}
FAULTY = faults(
    ("biased_running_var", _fused, ALL, "running_var is updated with the biased variance."),
    ("momentum_convention", _scale_shift, ALL, "momentum weights the old running value, as in Keras."),
    ("narrow_mean_accumulator", _scale_shift, HALVES, "The mean's per-lane sums are kept in x's dtype."),
    ("mask_before_add", _fused, ALL, "Backward only: the ReLU mask is taken before the residual is added."),
    ("eval_mode_dx", _fused, ALL, "Backward only: dx treats the batch statistics as constants."),
)
