"""Faults of real kernels, each with a direct calculation that says whether this torch still has it."""

import torch
from torch.nn.functional import batch_norm


def _train(x, parameters=torch.float32):
    weight = torch.ones(x.shape[1], dtype=parameters)
    return batch_norm(x, None, None, weight, torch.zeros_like(weight), True)


def _is_off(x, parameters=torch.float32, dy=None):
    answers = []
    for leaf, dtype in ((x.detach(), parameters), (x.double().contiguous(), torch.float64)):
        y = _train(leaf.requires_grad_(), dtype)
        if dy is not None:
            (y,) = torch.autograd.grad(y, leaf, dy if leaf.dtype == dy.dtype else dy.double().contiguous())
        answers.append(y.double())
    return not torch.allclose(*answers, rtol=0, atol=0.02 * max(answers[1].abs().max().item(), 0.1))


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def serial_sum_in_channels_last():
    return _is_off((100 + _noise(32, 2, 224, 224)).contiguous(memory_format=torch.channels_last))


def serial_sum_on_a_constant_channel():
    return _is_off(torch.full((4096, 2), 100.1))


def layout_hidden_by_a_size_one_axis():
    return _is_off(_noise(4, 5, 3).permute(2, 0, 1)[None], dy=_noise(1, 3, 4, 5))


def strided_running_statistics():
    x = torch.ones(2, 2, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    mean, var = torch.tensor([0.0, 9, 0, 9])[::2], torch.tensor([1.0, 9, 1, 9])[::2]
    (dx,) = torch.autograd.grad(batch_norm(x, mean, var), x, torch.ones_like(x))
    return not torch.allclose(dx, torch.ones_like(dx), atol=1e-3)


def backward_sum_in_fp16():
    x = torch.tensor([[-300.0, 0], [0, 0], [300, 0]], dtype=torch.float16)[:, :1]
    return _is_off(x, dy=torch.tensor([[-200.0], [100], [200]], dtype=torch.float16))


def mean_rounded_to_fp16():
    return _is_off(torch.tensor([[1024.0], [1025]], dtype=torch.float16), torch.float16)


def mean_rounded_to_bf16():
    return _is_off(torch.tensor([[100.0], [100.5]], dtype=torch.bfloat16), torch.bfloat16)


def accumulator_overflow():
    return _is_off(torch.tensor([[-2e19], [2e19]]))


# Where a sweep must see each, and the cause that it must name. The extreme range gives no findings.
KNOWN = {
    serial_sum_in_channels_last: ("channels_last", "fp32", "fp32", "serial_summation"),
    serial_sum_on_a_constant_channel: ("contiguous", "fp32", "fp32", "serial_summation"),
    layout_hidden_by_a_size_one_axis: ("strided", "fp32", "fp32", "stride_handling"),
    backward_sum_in_fp16: ("strided", "fp16", "fp32", "range_overflow"),
    mean_rounded_to_fp16: ("contiguous", "fp16", "cast", "low_precision_statistics"),
    mean_rounded_to_bf16: ("contiguous", "bf16", "cast", "low_precision_statistics"),
}
