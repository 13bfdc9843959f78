"""NumPy arrays in the four formats, and rounding to them. ml_dtypes supplies bfloat16."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bnaudit.floats.formats import BF16, FORMATS, Format

Array = NDArray[Any]


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """By NumPy's name for it, or that of ml_dtypes, which takes half a second to import."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (teaches NumPy these names)
    return np.dtype(name)


@cache
def _format(dtype: np.dtype[Any]) -> Format | None:
    return next((f for f in FORMATS.values() if f.long_name == dtype.name and dtype.isnative), None)


def is_float(array: Array) -> bool:
    return _format(array.dtype) is not None


def format_of(array: Array) -> Format:
    if not (fmt := _format(array.dtype)):
        raise KeyError(array.dtype)
    return fmt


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
        return wide.astype(dtype_named(fmt.long_name))


def round_to(values: ArrayLike, fmt: Format) -> Array:
    return decode(encode(values, fmt))


def channel_rows(tensor: Array) -> Array:
    """An (N, C, ...) tensor as (C, n)."""
    return np.ascontiguousarray(np.moveaxis(tensor, 1, 0)).reshape(tensor.shape[1], -1)
