"""Per-head RMS norm of queries (x) and keys, (batch, tokens, heads, dim), then rotate-half RoPE."""

import torch
from _common import ALL, HALVES, cases, faults, lane_sum, rms_dx, rows, through, tree_sum, variant

__all__ = ["DTYPES", "FAULTY", "SOUND", "inputs", "reference"]
DTYPES = ALL


def reference(x, k, q_weight, k_weight, cos, sin, eps=1e-6):
    def norm(t, weight):
        tf = t.float()
        return (tf * torch.rsqrt(tf.pow(2).mean(-1, keepdim=True) + eps) * weight.float()).type_as(t)

    def rope(t):
        first, second = t.float().chunk(2, dim=-1)
        c, s = cos[None, :, None, :], sin[None, :, None, :]
        return torch.cat((first * c - second * s, second * c + first * s), dim=-1).type_as(t)

    return rope(norm(x, q_weight)), rope(norm(k, k_weight))


def inputs(dtype):
    shapes = [
        (2, 32, 8, 2, 64),
        (3, 17, 3, 1, 80),
        (1, 600, 4, 2, 32),
        (1, 24, 4, 4, 128),
        (2, 20, 6, 2, 96),
        (1, 48, 8, 1, 128),
    ]
    out = []
    for d, (batch, tokens, q_heads, k_heads, dim) in cases(4, dtype, shapes):
        angle = torch.outer(torch.arange(tokens).double(), 1e4 ** (-torch.arange(0, dim, 2).double() / dim))
        q, k = d.act(batch, tokens, q_heads, dim), d.act(batch, tokens, k_heads, dim)
        out.append((q, k, d.gain(dim), d.gain(dim), angle.cos().float(), angle.sin().float(), 1e-6))
    return out


def _rotate(t, cos, sin):
    low, high = t.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat((torch.addcmul(low * cos, high, -sin), torch.addcmul(high * cos, low, sin)), -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, weight, cos, sin, eps, bug):
        tf = t.float()
        if bug == "narrow_tables":
            cos, sin = through(cos, t.dtype), through(sin, t.dtype)
        rstd = torch.rsqrt(lane_sum(tf * tf, 32) / t.shape[-1] + eps)
        ctx.save_for_backward(t, weight, cos, sin, rstd)
        ctx.bug = bug
        return _rotate(tf * rstd * weight.float(), cos, sin).to(t.dtype)

    @staticmethod
    def backward(ctx, dy):
        t, weight, cos, sin, rstd = ctx.saved_tensors
        g = _rotate(dy.float(), cos, sin if ctx.bug == "backward_rotation_sign" else -sin)
        xhat = t.float() * rstd
        dt, dw = rms_dx(g * weight.float(), xhat, rstd), rows(g * xhat).sum(0)
        return dt.to(t.dtype), dw.to(weight.dtype), None, None, None, None


def _fused(x, k, q_weight, k_weight, cos, sin, eps=1e-6, *, bug):
    return _Fused.apply(x, q_weight, cos, sin, eps, bug), _Fused.apply(k, k_weight, cos, sin, eps, bug)


def _packed(x, k, q_weight, k_weight, cos, sin, eps=1e-6, *, bug):
    """One launch over all query and key heads; the 1 / rms factor is applied after the rotation."""
    heads, position = (x.shape[2], k.shape[2]), torch.arange(x.shape[1])
    t, head = torch.cat((x, k), 2).float(), torch.arange(sum(heads))[:, None]
    is_query = head <= heads[0] if bug == "head_boundary" else head < heads[0]
    if bug == "block_local_position":
        position = position % 256
    rotated = _rotate(
        t * torch.where(is_query, q_weight.float(), k_weight.float()), cos[position], sin[position]
    )
    y = rotated / (tree_sum(t * t) / t.shape[-1] + eps).sqrt()
    return tuple(part.to(x.dtype).contiguous() for part in y.split(heads, 2))


def _complex(x, k, q_weight, k_weight, cos, sin, eps=1e-6, *, bug):
    phase = torch.complex(cos, sin)[:, None]

    def head(t, weight):
        tf = t.float()
        ms = torch.linalg.vecdot(tf, tf).unsqueeze(-1) * (1.0 / t.shape[-1])
        h = through(tf * (torch.rsqrt(ms + eps) * weight.float()), t.dtype)
        if bug == "interleaved_pairs":
            return torch.view_as_real(torch.complex(h[..., ::2], h[..., 1::2]) * phase).flatten(-2)
        turned = torch.complex(*h.chunk(2, -1)) * phase
        return torch.cat((turned.real, turned.imag), -1)

    return head(x, q_weight).to(x.dtype), head(k, k_weight).to(k.dtype)


SOUND = {
    "lanes_manual_backward": variant(_fused),
    "packed_heads": variant(_packed),
    "complex_multiply": variant(_complex),
}
FAULTY = faults(
    ("interleaved_pairs", _complex, ALL, "Adjacent elements are paired (GPT-J) instead of the two halves."),
    ("head_boundary", _packed, ALL, "An off-by-one gives the first key head the query weight."),
    ("block_local_position", _packed, ALL, "Table lookups omit the block offset: positions wrap at 256."),
    ("narrow_tables", _fused, HALVES, "The fp32 cos and sin tables are cast to the input dtype."),
    ("backward_rotation_sign", _fused, ALL, "Backward only: the gradient is rotated forwards, not back."),
)
