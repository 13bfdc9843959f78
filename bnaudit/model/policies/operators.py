"""Running only chosen operator types in low precision, in a model that is otherwise fp32."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnaudit.casting.dispatch import plain_name
from bnaudit.tracing.nested_tensors import floats_in, map_floats


class LowPrecisionOperators(TorchFunctionMode):
    """Rounds all the operands of the chosen operators to `dtype`, and widens their results again."""

    def __init__(self, names: Collection[str], dtype: torch.dtype) -> None:
        super().__init__()
        self._names, self._dtype = names, dtype
        self.called: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, plain_name(getattr(func, "__name__", ""))
        originals = floats_in((args, kwargs))
        if name not in self._names or not originals:
            result = func(*args, **kwargs)
            if originals and floats_in(result) and name != "get":
                self.called.add(name)
            return result
        self.called.add(name)
        low_args, low_kwargs = map_floats(lambda tensor: tensor.to(self._dtype, copy=True), (args, kwargs))
        rounded = floats_in((low_args, low_kwargs))
        result = func(*low_args, **low_kwargs)
        for original, low in zip(originals, rounded, strict=True):
            if low is result:  # it worked in place, or had nothing to do
                return original.copy_(low) if low._version else low.to(original.dtype)
            # Batch norm updates its running statistics without raising their version.
            is_statistic = "batch_norm" in name and low.ndim == 1 and not original.requires_grad
            if is_statistic and not torch.equal(low, original.to(self._dtype)):
                original.copy_(low)
        return map_floats(Tensor.float, result)
