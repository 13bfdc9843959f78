"""Same-padded conv2d + eval-mode batch norm, which the kernels fold into the weights (fp32 only)."""

import torch
import torch.nn.functional as F
from _common import F32, cases, faults, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = (F32,)


def reference(x, weight, bias, gamma, beta, running_mean, running_var, eps=1e-5):
    y = F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)
    return F.batch_norm(y, running_mean, running_var, gamma, beta, training=False, eps=eps)


def inputs(dtype):
    shapes = [
        (32, 3, 4, 16, 14, 14),
        (7, 5, 3, 5, 9, 13),
        (16, 1, 64, 24, 6, 6),
        (24, 3, 2, 32, 12, 12),
        (16, 3, 2, 8, 16, 16),
        (12, 3, 2, 16, 10, 10),
    ]
    out = []
    for d, (c, k, *s) in cases(11, dtype, shapes):
        x, weight = d.act(*s), d.normal(c, s[1], k, k, std=(s[1] * k * k) ** -0.5)
        bias = d.normal(c, std=0.3)
        with torch.no_grad():  # running statistics near those of the data, as after training
            var, mean = torch.var_mean(F.conv2d(x, weight, bias, padding=k // 2), (0, 2, 3))
        mean, var = mean + 0.2 * var.sqrt() * d.raw(c), var * torch.exp(0.3 * d.raw(c))
        out.append((x, weight, bias, d.gain(c), d.normal(c, std=0.3), mean, var, 1e-5))
    return out


def _tf32(t):
    """Rounds to 10 mantissa bits; gradients pass straight through."""
    rounded = ((t.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(F32)
    return t + (rounded - t.detach())


def _direct(x, weight, bias, gamma, beta, running_mean, running_var, eps=1e-5, *, bug):
    a = gamma * torch.rsqrt(running_var if bug == "eps_left_out" else running_var + eps)
    b = bias - running_mean * a if bug == "conv_bias_unscaled" else (bias - running_mean) * a
    return F.conv2d(x, weight * a.view(-1, 1, 1, 1), b + beta, padding=weight.shape[-1] // 2)


def _im2col(x, weight, bias, gamma, beta, running_mean, running_var, eps=1e-5, *, bug):
    k, std = weight.shape[-1], (running_var + eps).sqrt()
    w, cols = weight.flatten(1) / std[:, None] * gamma[:, None], F.unfold(x, k, padding=k // 2)
    if bug == "tf32_matmul":
        w, cols = _tf32(w), _tf32(cols)
    y = sum(wt @ ct for wt, ct in zip(w.split(64, 1), cols.split(64, 1), strict=False))
    return (y + ((bias - running_mean) / std * gamma + beta)[:, None]).unflatten(-1, x.shape[2:])


class _Taps(torch.autograd.Function):
    """One channel matmul for each filter tap."""

    @staticmethod
    def forward(ctx, x, weight, bias, gamma, beta, running_mean, running_var, eps, bug):
        k, (height, width) = weight.shape[-1], x.shape[2:]
        rstd, centre = (running_var + eps).sqrt().reciprocal(), bias - running_mean
        folded, padded = weight * (gamma * rstd).view(-1, 1, 1, 1), F.pad(x, (k // 2,) * 4)
        y = sum(
            torch.einsum("oc,nchw->nohw", folded[..., i, j], padded[..., i : i + height, j : j + width])
            for i in range(k)
            for j in range(k)
        )
        ctx.save_for_backward(x, weight, folded, gamma, rstd, centre)
        ctx.bug = bug
        return (y + torch.addcmul(beta, centre, gamma * rstd).view(-1, 1, 1)).contiguous()

    @staticmethod
    def backward(ctx, dy):
        x, weight, folded, gamma, rstd, centre = ctx.saved_tensors
        pad, a = weight.shape[-1] // 2, gamma * rstd
        dx = F.conv_transpose2d(dy, folded, padding=pad)
        dfolded, dbeta = torch.nn.grad.conv2d_weight(x, weight.shape, dy, padding=pad), dy.sum((0, 2, 3))
        da = (dfolded * weight).sum((1, 2, 3))
        if ctx.bug != "dgamma_without_bias_path":
            da = da + dbeta * centre
        dw = dfolded if ctx.bug == "dweight_of_folded" else dfolded * a.view(-1, 1, 1, 1)
        return dx, dw, dbeta * a, da * rstd, dbeta, None, None, None, None


def _taps(x, weight, bias, gamma, beta, running_mean, running_var, eps=1e-5, *, bug):
    return _Taps.apply(x, weight, bias, gamma, beta, running_mean, running_var, eps, bug)


SOUND = {
    "direct_fold": variant(_direct),
    "im2col_split_k": variant(_im2col),
    "taps_manual_backward": variant(_taps),
}
FAULTY = faults(
    ("conv_bias_unscaled", _direct, DTYPES, "The conv bias is carried over without the norm's scale."),
    ("eps_left_out", _direct, DTYPES, "The fold divides by sqrt(running_var), without eps."),
    ("tf32_matmul", _im2col, DTYPES, "The matmul rounds its operands to TF32."),
    ("dgamma_without_bias_path", _taps, DTYPES, "Backward only: dgamma omits the folded bias's share."),
    ("dweight_of_folded", _taps, DTYPES, "Backward only: dweight is the gradient of the folded weight."),
)
