"""Kernels that look sound wherever they are not looked at."""

import torch
from support.algorithms import two_pass

import bnaudit


def _off_when(holds, share=0.05):
    def kernel(x, *rest):
        y = two_pass(x, *rest)
        return y * (1 + share) if holds(x, rest[4]) else y

    return kernel


def _declines_unless(holds):
    def kernel(x, *rest):
        if not holds(x, rest[4]):
            raise NotImplementedError("not in this kernel")
        return two_pass(x, *rest)

    return kernel


def _n(x):
    return x.numel() // x.shape[1]


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return 2 * y


def lacks_backward(x, *rest):
    y = two_pass(x, *rest)
    return _Doubled.apply(y) if rest[4] else y


def lacks_an_operator(x, *rest):
    if rest[4]:
        torch.linalg.eigh(torch.eye(2).half())
    return two_pass(x, *rest)


def forgets_the_offset(x, *rest):
    if not x.is_contiguous():
        return two_pass(x, *rest)
    return two_pass(x.detach().as_strided(x.shape, x.stride(), 0) + (x - x.detach()), *rest)


def caps_the_batch(x, running_mean, running_var, *rest):
    """It writes 65,535 rows, as a launch grid of that height would."""
    y = two_pass(x, running_mean, running_var, *rest)
    return torch.cat([y[:65535], y[65535:] * 0])


eval_only = _declines_unless(lambda x, training: not training)
contiguous_only = _declines_unless(lambda x, training: x.is_contiguous())
narrow_only = _declines_unless(lambda x, training: x.shape[1] < 5)
off_in_long_eval = _off_when(lambda x, training: not training and _n(x) > 131_072)
off_in_large_batches = _off_when(lambda x, training: x.ndim == 4 and len(x) > 256)
off_on_a_fast_path = _off_when(lambda x, training: x.shape[1] % 8 == 0 and _n(x) >= 4096)
forward_only = bnaudit.kernel(forward_only=True)(lambda *arguments: two_pass(*arguments))
only_fp16 = bnaudit.kernel(dtypes="fp16")(lambda *arguments: two_pass(*arguments))
off_on_threads = _off_when(lambda x, training: torch.get_num_threads() > 1)
off_without_dx = _off_when(lambda x, training: torch.is_grad_enabled() and not x.requires_grad)
off_without_autograd = _off_when(lambda x, training: not torch.is_grad_enabled())
