"""NumPy arrays as carriers of the four formats. A uint16 array always holds bfloat16 bits."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bnaudit.formats import BF16, FORMATS, Format

Array = NDArray[Any]

_BY_STORAGE = {np.dtype(f.storage): f for f in FORMATS.values()}


def is_float(array: Array) -> bool:
    return array.dtype in _BY_STORAGE


def format_of(array: Array) -> Format:
    return _BY_STORAGE[array.dtype]


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def same_bits(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and bool(np.array_equal(bits(a), bits(b)))


def decode(array: Array) -> Array:
    """The stored values as float64, exactly."""
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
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
        if fmt != BF16:
            return wide.astype(fmt.storage)
        spacing = ulp(wide, fmt)
        rounded = np.asarray(np.rint(wide / spacing) * spacing, dtype=np.float32)
    return np.asarray(rounded.view(np.uint32) >> 16, dtype=np.uint16)


def round_to(values: ArrayLike, fmt: Format) -> Array:
    return decode(encode(values, fmt))


def channel_rows(tensor: Array) -> Array:
    """An (N, C, ...) tensor as (C, n)."""
    return np.ascontiguousarray(np.moveaxis(tensor, 1, 0)).reshape(tensor.shape[1], -1)
