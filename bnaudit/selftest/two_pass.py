"""A sound batch norm in small steps. Each kernel of the catalogue changes one or two of them."""

from copy import copy
from typing import Any, ClassVar

import torch
from torch import Tensor


class TwoPass:
    """The mean, then the squared deviations from it, each summed as a tree in fp32.

    An instance is a kernel. Its steps see a tensor as one row for each channel, and a vector as a column.
    """

    cause: ClassVar[str] = ""  # what a diagnosis should say; empty for a sound kernel
    dtypes: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "bf16", "fp64")  # where the fault, if any, applies

    def __init__(self) -> None:
        self.__name__ = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    def __call__(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training and x.numel() == x.shape[1]:
            raise ValueError("one value per channel has no variance")
        if not x.numel():
            return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, training)
        self.storage, self.training, self.shape = x.dtype, training, x.shape
        differentiated: Any = _Differentiated
        y: Tensor = differentiated.apply(self, x, weight, bias, running_mean, running_var, momentum, eps)
        return y

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.promote_types(self.storage, torch.float32))

    def stored(self, tensor: Tensor) -> Tensor:
        """Round to the data's format, and widen again."""
        return tensor.to(self.storage).to(tensor.dtype)

    def rows(self, tensor: Tensor) -> Tensor:
        # Moved while it is still narrow, since the time goes to passes over memory.
        return self.widen(tensor.transpose(0, 1).reshape(tensor.shape[1], -1).contiguous())

    def column(self, vector: Tensor) -> Tensor:
        return self.widen(vector)[:, None]

    def total(self, rows: Tensor) -> Tensor:
        return rows.sum(1, keepdim=True)

    def mean(self, x: Tensor) -> Tensor:
        return self.total(x) / x.shape[1]

    def variance(self, x: Tensor, mean: Tensor) -> Tensor:
        return self.total((x - mean).pow_(2)) / x.shape[1]

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(x)
        return mean, self.variance(x, mean)

    def inverse_std(self, var: Tensor, eps: float, n: int) -> Tensor:
        return 1 / torch.sqrt(var + eps)

    def normalise(self, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (x - mean).mul_(invstd).mul_(weight).add_(bias)

    def output(self, rows: Tensor) -> Tensor:
        return rows.to(self.storage)

    def unbiased(self, var: Tensor, n: int) -> Tensor:
        return var * (n / (n - 1))

    def update(self, running: Tensor, batch: Tensor, momentum: float) -> None:
        running.copy_((1 - momentum) * self.widen(running) + momentum * batch[:, 0])

    def forward(
        self, x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The mean and the inverse standard deviation that normalise x."""
        n = x.shape[1]
        if not self.training:
            assert running_mean is not None and running_var is not None
            return self.column(running_mean), self.inverse_std(self.column(running_var), eps, n)
        mean, var = self.statistics(x)
        if running_mean is not None and running_var is not None:
            self.update(running_mean, mean, momentum)
            self.update(running_var, self.unbiased(var, n), momentum)
        return mean, self.inverse_std(var, eps, n)

    def gradient_rows(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.rows(dy)

    def gradient_sums(self, dy: Tensor, xh: Tensor) -> tuple[Tensor, Tensor]:
        """dbias and dweight."""
        return self.total(dy), self.total(dy * xh)

    def through_statistics(self, xh: Tensor, dbias: Tensor, dweight: Tensor) -> Tensor | float:
        """The part of dy that moving the batch's mean and variance takes back."""
        return (xh * dweight).add_(dbias).div_(xh.shape[1]) if self.training else 0.0

    def gain(self, weight: Tensor, invstd: Tensor) -> Tensor:
        return weight * invstd


def unrows(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, steps: TwoPass, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        rows = steps.rows(x)
        mean, invstd = steps.forward(rows, *rest)
        gain = torch.ones_like(mean) if weight is None else steps.column(weight)
        shift = torch.zeros_like(mean) if bias is None else steps.column(bias)
        y = steps.output(steps.normalise(rows, mean, invstd, gain, shift))
        ctx.kept = copy(steps), x, rows, mean, invstd, gain  # a copy, since another call may come in between
        return unrows(y, x.shape).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        steps, x, rows, mean, invstd, weight = ctx.kept
        dy, xh = steps.gradient_rows(gradients[0], x), (rows - mean).mul_(invstd)
        dbias, dweight = steps.gradient_sums(dy, xh)
        dx = (dy - steps.through_statistics(xh, dbias, dweight)).mul_(steps.gain(weight, invstd))
        parameters = (
            g[:, 0] if wanted else None
            for g, wanted in zip((dweight, dbias), ctx.needs_input_grad[2:4], strict=True)
        )
        return None, unrows(dx.to(x.dtype), x.shape), *parameters, None, None, None, None
