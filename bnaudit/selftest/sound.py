"""Ways to get batch norm right. An alarm on any of these is bnaudit's fault."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bnaudit.selftest.two_pass import TwoPass, unrows


class CorrectedTwoPass(TwoPass):
    """The second pass also measures the error of the first, and takes it out."""

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        guess = self.mean(x)
        error = self.mean(x - guess)
        return guess + error, (self.variance(x, guess) - error**2).clamp(min=0)


def _merged_as_a_tree(count: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    while count.shape[1] > 1:
        (n_a, n_b), (mean_a, mean_b), (squares_a, squares_b) = (
            pad(part, (0, part.shape[1] % 2)).unflatten(1, (-1, 2)).unbind(2)
            for part in (count, mean, squares)
        )
        count, gap = n_a + n_b, mean_b - mean_a
        mean, squares = mean_a + gap * (n_b / count), squares_a + squares_b + gap * (n_a * n_b / count) * gap
    return mean, squares / count


class ChanMerge(TwoPass):
    """Counts, means and squared deviations, merged in pairs."""

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _merged_as_a_tree(torch.ones_like(x), x, torch.zeros_like(x))


class Welford(TwoPass):
    """Welford's update in many short lanes, merged in pairs."""

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = x.split(-(-x.shape[1] // 4), 1)
        count, mean, squares = torch.ones_like(first), first.clone(), torch.zeros_like(first)
        for values in others:
            lanes = slice(None), slice(values.shape[1])
            count[lanes] += 1
            gap = values - mean[lanes]
            mean[lanes] += gap / count[lanes]
            squares[lanes] += gap * (values - mean[lanes])
        return _merged_as_a_tree(count, mean, squares)


class ScaleAndShift(TwoPass):
    """y = x * a + b, as most fast kernels have it."""

    def normalise(self, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        scale = weight * invstd
        return x * scale + (bias - mean * scale)


class InFloat64(TwoPass):
    """Everything in float64, rounded at the end."""

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.double()


class ByAutograd(TwoPass):
    """The forward formula alone, differentiated by autograd."""

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        running_mean, running_var, weight, bias, self.training, momentum, eps = arguments
        if not x.numel():
            return super().__call__(x, *arguments)
        self.storage = x.dtype
        rows = self.rows(x)
        mean, invstd = self.forward(rows, running_mean, running_var, momentum, eps)
        y = (rows - mean) * invstd
        y = y if weight is None else y * self.column(weight)
        return unrows(self.output(y if bias is None else y + self.column(bias)), x.shape)

    def inverse_std(self, var: Tensor, eps: float, n: int) -> Tensor:
        return torch.rsqrt(var + eps)

    def update(self, running: Tensor, batch: Tensor, momentum: float) -> None:
        super().update(running, batch.detach(), momentum)
