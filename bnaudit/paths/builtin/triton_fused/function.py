"""relu(BN(x) + z) as one autograd function, written to be sound on the whole wide range."""

from typing import Any

import torch
from torch import Tensor

from bnaudit.paths.builtin.triton_fused.kernels import (
    INTERPRETED,
    bn_input_gradient,
    bn_merge_gradients,
    bn_merge_moments,
    bn_normalise_add_relu,
    bn_sum_gradients,
    bn_sum_moments,
)
from bnaudit.paths.builtin.triton_fused.tiling import Tiling

_LARGEST_N = 2**30  # positions in a channel are 32-bit integers, and the last tile reaches past n


def batch_norm_add_relu(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    z: Tensor,
) -> Tensor:
    """relu(torch.nn.functional.batch_norm(x, ...) + z), rounded once, for fp32, fp16 and bf16 CUDA tensors.

    Packed NCHW and NHWC tensors are read in place; any other strides are copied first.
    """
    return with_statistics(x, running_mean, running_var, weight, bias, training, momentum, eps, z=z)[0]


def with_statistics(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    z: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, and the mean and 1 / sqrt(var + eps) that normalised it."""
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    _check(x, z, {name: vector for name, vector in vectors.items() if vector is not None}, training, eps)
    if not x.numel():  # nothing to launch, and PyTorch has the gradients of 0
        y = torch.nn.functional.batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps
        )
        return y + z, _fp32(None, x, 0.0), _fp32(None, x, 1.0)
    channels_last = x.movedim(1, -1).is_contiguous()
    # Autograd differentiates these copies and casts, each of which is nothing in the usual case.
    x, z = _packed(x, channels_last), _packed(z, channels_last)
    weight, bias = _fp32(weight, x, 1.0), _fp32(bias, x, 0.0)
    with torch.cuda.device_of(x):  # Triton launches on the current device
        result: tuple[Tensor, Tensor, Tensor] = _BatchNormAddRelu.apply(  # type: ignore[no-untyped-call]
            x,
            z,
            weight,
            bias,
            (running_mean, running_var),
            channels_last,
            training,
            float(momentum),
            float(eps),
        )
    return result


def _check(x: Tensor, z: Tensor, vectors: dict[str, Tensor], training: bool, eps: float) -> None:
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if not x.is_cuda and not INTERPRETED:
        raise ValueError(f"x must be on a CUDA device, not on {x.device}")
    if x.ndim < 2 or x.numel() > _LARGEST_N * x.shape[1]:
        raise ValueError(f"x must be (N, C, ...) with at most 2^30 values per channel, not {tuple(x.shape)}")
    if (z.shape, z.dtype, z.device) != (x.shape, x.dtype, x.device):
        raise ValueError("z must have the shape, dtype and device of x")
    for name, vector in vectors.items():
        if (vector.shape, vector.device) != (x.shape[1:2], x.device) or not vector.is_floating_point():
            raise ValueError(f"{name} must hold {x.shape[1]} floats on {x.device}")
    if training and x.numel() == x.shape[1]:
        raise ValueError("training needs more than one value per channel")
    if not training and not {"running_mean", "running_var"} <= vectors.keys():
        raise ValueError("eval mode needs running_mean and running_var")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, and is {eps}")


def _aligned(tensor: Tensor) -> Tensor:
    """Triton would compile each kernel again, with narrow loads, for every mix of misaligned pointers."""
    return tensor.clone() if tensor.storage_offset() * tensor.itemsize % 16 else tensor


def _packed(tensor: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return _aligned(tensor.contiguous())
    rows = tensor.movedim(1, -1)
    return _aligned(tensor) if rows.is_contiguous() else rows.contiguous().movedim(-1, 1)


def _fp32(vector: Tensor | None, x: Tensor, default: float) -> Tensor:
    if vector is None:
        return x.new_full(x.shape[1:2], default, dtype=torch.float32)
    return _aligned(vector.float().contiguous())


def _new_fp32(x: Tensor, *rows: int) -> Tensor:
    return x.new_empty((x.shape[1], *rows), dtype=torch.float32)


def _batch_statistics(
    x: Tensor, tiling: Tiling, running: tuple[Any, Any], momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    sums, mean, invstd = _new_fp32(x, 3, tiling.parts), _new_fp32(x), _new_fp32(x)
    updated = [_fp32(vector, x, 0.0) for vector in running]
    bn_sum_moments[tiling.grid](x, sums, parts=tiling.parts, **tiling.arguments)
    bn_merge_moments[tiling.merge_grid](
        sums,
        mean,
        invstd,
        *updated,
        momentum,
        eps,
        tiling.n,
        part_size=tiling.part_size,
        **tiling.merge_arguments,
    )
    for vector, new in zip(running, updated, strict=True):
        if vector is not None and vector is not new:
            vector.copy_(new)
    return mean, invstd


class _BatchNormAddRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        z: Tensor,
        weight: Tensor,
        bias: Tensor,
        running: tuple[Any, Any],
        channels_last: bool,
        training: bool,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tiling = Tiling.of(x.shape, channels_last)
        if training:
            mean, invstd = _batch_statistics(x, tiling, running, momentum, eps)
        else:
            mean = _new_fp32(x).copy_(running[0])
            invstd = _new_fp32(x).copy_((running[1].double() + eps).rsqrt())
        y = torch.empty_like(x)
        bn_normalise_add_relu[tiling.grid](x, z, y, mean, invstd, weight, bias, **tiling.arguments)
        context.tiling, context.training = tiling, training
        context.save_for_backward(x, y, weight, mean, invstd)
        context.mark_non_differentiable(mean, invstd)
        context.set_materialize_grads(False)  # or it would fill two tensors with zeros on every step
        return y, mean, invstd

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 9
        x, y, weight, mean, invstd = context.saved_tensors
        tiling = context.tiling
        dy, dz = _packed(dy, tiling.channels_last), torch.empty_like(x)
        sums, dweight, dbias = _new_fp32(x, 2, tiling.parts), _new_fp32(x), _new_fp32(x)
        bn_sum_gradients[tiling.grid](x, y, dy, dz, mean, sums, parts=tiling.parts, **tiling.arguments)
        bn_merge_gradients[tiling.merge_grid](sums, invstd, dweight, dbias, **tiling.merge_arguments)
        if context.training:
            dx = torch.empty_like(x)
            bn_input_gradient[tiling.grid](
                x, dz, dx, mean, invstd, weight, dweight, dbias, **tiling.arguments
            )
        else:
            dx = (dz * (weight * invstd).view(-1, *[1] * (x.ndim - 2))).to(x.dtype)
        return dx, dz, dweight, dbias, None, None, None, None, None
