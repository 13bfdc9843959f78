"""What changes beneath a model so that its runs in several formats are quick, and comparable."""

from typing import Any

import torch
from torch import Tensor

from bnaudit.casting.dispatch import Interceptor, operator_name
from bnaudit.tracing.modules import HALVES
from bnaudit.tracing.nested_tensors import floats_in, map_floats

_PRODUCTS = {
    "convolution", "_convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm",
    "conv1d", "conv2d", "conv3d", "linear", "matmul",  # inference mode leaves these whole
}  # fmt: skip
_RANDOM_FILLS = {"bernoulli_", "uniform_", "normal_", "exponential_"}
_RANDOM_FACTORIES = {"rand", "randn", "rand_like", "randn_like"}


class Arithmetic(Interceptor):
    """Draws the same random numbers in every format, and computes 16-bit products by way of fp32.

    Most CPUs have no 16-bit arithmetic, and torch's fallback convolution is many times slower than fp32's.
    Tensor cores multiply the rounded operands exactly, add in fp32 and round once, so widening the operands
    and rounding the result is the same calculation, but for the order of the sum. `native` leaves
    the products to torch.
    """

    def __init__(self, native: bool = False) -> None:
        super().__init__()
        self._native = native

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name in _RANDOM_FILLS and args[0].is_floating_point():
            rest = map_floats(Tensor.float, args[1:])
            return args[0].copy_(func(torch.empty(args[0].shape, dtype=torch.float32), *rest, **kwargs))
        if name in _RANDOM_FACTORIES and not func._schema.is_mutable:
            wanted = kwargs.get("dtype") or (
                args[0].dtype if name.endswith("like") else torch.get_default_dtype()
            )
            if wanted.is_floating_point:
                return func(*args, **{**kwargs, "dtype": torch.float32}).to(wanted)
        dtypes = {tensor.dtype for tensor in floats_in((args, kwargs))}
        if len(dtypes) != 1 or not dtypes <= set(HALVES) or func._schema.is_mutable:
            return func(*args, **kwargs)
        if self._native or name not in _PRODUCTS:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                # A few operators have 16-bit kernels only on GPUs.
                if "not implemented for" not in str(error):
                    raise
        (half,) = dtypes
        wide = func(*map_floats(Tensor.float, args), **map_floats(Tensor.float, kwargs))
        return map_floats(lambda tensor: tensor.to(half), wide)


class Float64Throughout(Interceptor):
    """Keeps the reference in float64 where the model asks for fp32 itself, as with `x.float()`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if value is torch.float32 and operator_name(func) != "view":  # which reinterprets bits
                return torch.float64
            if func.is_view or func._schema.is_mutable:
                return value
            return map_floats(
                lambda tensor: tensor.double() if tensor.dtype == torch.float32 else tensor, value
            )

        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})
