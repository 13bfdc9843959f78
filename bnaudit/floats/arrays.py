"""NumPy arrays in the four formats, and rounding to them. ml_dtypes supplies bfloat16."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bnaudit.floats.formats import BF16, FORMATS, Format

Array = NDArray[Any]

_BY_DTYPE = {np.dtype(f.long_name): f for f in FORMATS.values()}


def is_float(array: Array) -> bool:
    return array.dtype in _BY_DTYPE


def format_of(array: Array) -> Format:
    return _BY_DTYPE[array.dtype]


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def same_bits(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and bool((bits(a) == bits(b)).all())


def decode(array: Array) -> Array:
    """The stored values as float64, exactly."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.float64)


def ulp(values: ArrayLike, fmt: Format) -> Array:
    """The spacing of `fmt` at each value."""
    exponent = np.frexp(np.maximum(np.abs(values), fmt.smallest_normal))[1]
    return np.asarray(np.ldexp(1.0, exponent - fmt.precision))


def encode(values: ArrayLike, fmt: Format) -> Array:
    """Round to `fmt`, once, to nearest even."""
    wide = np.asarray(values, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if fmt == BF16:  # which ml_dtypes reaches by way of fp32, and so would round twice
            spacing = ulp(wide, fmt)
            wide = np.asarray(np.rint(wide / spacing) * spacing)
        return wide.astype(fmt.long_name)


def round_to(values: ArrayLike, fmt: Format) -> Array:
    return decode(encode(values, fmt))


def channel_rows(tensor: Array) -> Array:
    """An (N, C, ...) tensor as (C, n)."""
    return np.ascontiguousarray(np.moveaxis(tensor, 1, 0)).reshape(tensor.shape[1], -1)
