"""A case's tensors as Python source, in the calls that a user would write."""

import math
from itertools import permutations

import numpy as np

from bnaudit.cases.case import GAP_VALUE
from bnaudit.cases.strides import dense_strides, element_strides
from bnaudit.floats.arrays import Array, channel_rows, decode, encode, format_of
from bnaudit.floats.formats import FP32, Format
from bnaudit.norms.ops import Grouping

_MOST_NUMBERS = 128  # in one tensor; more go to a file beside the script
_DENSE = "clone(memory_format=torch.contiguous_format)"
_MEMORY_FORMATS = {4: "channels_last", 5: "channels_last_3d"}


def shortest(value: float, fmt: Format | None) -> str:
    """A literal for the value: exact, or with `fmt` the fewest digits that round to it."""
    for digits in range(max(fmt.precision // 4, 1), 10) if fmt else ():
        short = float(f"{value:.{digits}g}")
        # torch rounds to 16 bits by way of fp32, so both routes must agree.
        if fmt and encode(short, fmt) == encode(value, fmt) == encode(encode(short, FP32), fmt):
            value = value if len(repr(value)) <= len(repr(short)) + 2 else short
            break
    return repr(value)


def _literal(values: Array, fmt: Format | None) -> str:
    return (
        f"[{', '.join(_literal(part, fmt) for part in values)}]"
        if values.ndim
        else shortest(float(values), fmt)
    )


def _pattern(tensor: Array, period: int) -> tuple[Array, Array]:
    """What repeats in each channel, and the (channel, position) of the values that break the pattern."""
    rows = channel_rows(decode(tensor))
    n = rows.shape[1]
    for length in (length for length in (1, period) if 0 < length < n / 2):
        pattern = rows[:, length : 2 * length]  # not from the very start, where an outlier may be
        exceptions = np.argwhere(pattern[:, np.arange(n) % length] != rows)
        if len(exceptions) <= (min(len(rows), 4) if n > 16 else 0):
            return pattern, exceptions
    return rows, np.empty((0, 2), int)


class Source:
    """Writes tensors in torch on `device`, or in NumPy as float64 if that is None."""

    def __init__(self, device: str | None, period: int) -> None:
        self._device, self._period = device, period
        self.in_file: dict[str, Array] = {}

    def _array(self, name: str, values: Array, fmt: Format) -> str:
        if values.size > _MOST_NUMBERS:
            self.in_file[name] = values.astype(fmt.accumulator.long_name)
            numbers = f'numpy.load(__file__.removesuffix(".py") + ".npz")["{name}"]'
        else:
            numbers = _literal(values, fmt if self._device else None)
        if not self._device:
            return f"numpy.float64({numbers})"
        return f"torch.tensor({numbers}{self._options(fmt)})"

    def _options(self, fmt: Format) -> str:
        dtype = f", dtype=torch.{fmt.long_name}" if fmt != FP32 else ""
        return dtype + (f", device={self._device!r}" if self._device != "cpu" else "")

    def vector(self, name: str, vector: Array) -> str:
        values, fmt = decode(vector), format_of(vector)
        filler = {0: "zeros", 1: "ones"}.get(values[0]) if (values == values[0]).all() else None
        if not filler:
            return self._array(name, values, fmt)
        return (
            f"torch.{filler}({len(values)}{self._options(fmt)})"
            if self._device
            else f"numpy.{filler}({len(values)})"
        )

    def tensor(self, name: str, tensor: Array, grouping: Grouping) -> list[str]:
        """Lines that leave it contiguous under its name."""
        if grouping.spans_batch:
            return self._by_channel(name, tensor)
        if tensor.size <= _MOST_NUMBERS:
            return [f"{name} = {self._array(name, decode(tensor), format_of(tensor))}"]
        count = grouping.view[0]
        samples = tensor.reshape(count, -1)
        periods = (
            p for p in (1, self._period) if 0 < p < count and (samples == samples[np.arange(count) % p]).all()
        )
        kept = next(periods, count)
        lines, whole = self._by_channel(name, samples[:kept].reshape(1, -1, grouping.n)), name
        if kept < count:
            part, times = f"{name}.reshape({kept}, -1)", (-(-count // kept), 1)
            whole = (
                f"{part}.repeat{times}" if self._device else f"numpy.tile({part}, {times})"
            ) + f"[:{count}]"
        return [*lines, f"{name} = {whole}.reshape{tensor.shape}"]

    def _by_channel(self, name: str, tensor: Array) -> list[str]:
        pattern, exceptions = _pattern(tensor, self._period)
        fmt, (batch, channels, *image) = format_of(tensor), tensor.shape
        n, length = batch * math.prod(image), pattern.shape[1]
        if length == n:
            whole = pattern.reshape(channels, batch, *image).swapaxes(0, 1).copy()
            return [f"{name} = {self._array(name, whole, fmt)}"]
        rows, by_channel = self._array(name, pattern, fmt), (channels, batch, *image)
        if not self._device:
            filled = f"numpy.tile({rows}, {-(-n // length)})[:, :{n}]"
            filled += f".reshape{by_channel}.swapaxes(0, 1).copy()"
        elif length == 1:
            filled = f"{rows}.view{(1, channels, *[1] * len(image))}.repeat{(batch, 1, *image)}"
        else:
            filled = f"{rows}.repeat(1, {-(-n // length)})[:, :{n}]"
            filled += f".reshape{by_channel}.transpose(0, 1).{_DENSE}"
        lines = [f"{name} = {filled}"]
        for channel, position in exceptions.tolist():
            sample, *place = map(int, np.unravel_index(position, (batch, *image)))
            at = (sample, channel, *place)
            lines.append(f"{name}{list(at)} = {decode(tensor)[at].item()!r}")
        return lines


def laid_out(name: str, shape: tuple[int, ...], layout: str, storage_offset: int) -> str:
    """An expression for the contiguous tensor `name` in this layout; or empty, if it already is."""
    strides, start = element_strides(layout, shape)
    axes = list(range(len(shape)))
    order = next(
        (list(o) for o in permutations(axes) if tuple(dense_strides(shape, list(o))) == strides), None
    )

    def sliced(whole: tuple[int, ...], index: str) -> str:
        return f"{name}.new_full({whole}, {GAP_VALUE:g}){index}.copy_({name})"

    if storage_offset and order == axes:
        return sliced(
            (start + storage_offset + math.prod(shape),), f"[{start + storage_offset}:].view({shape})"
        )
    if not storage_offset:
        if order == axes and not start:
            return ""
        if len(shape) in _MEMORY_FORMATS and layout == "channels_last":
            return f"{name}.clone(memory_format=torch.{_MEMORY_FORMATS[len(shape)]})"
        if order and not start:
            return f"{name}.permute{tuple(order)}.{_DENSE}.permute{tuple(order.index(axis) for axis in axes)}"
        if layout == "stepped":
            return sliced((*shape[:-1], 2 * shape[-1]), "[..., ::2]")
        if layout == "cropped":
            return sliced((shape[0], *(size + 1 for size in shape[1:])), f"[:{', 1:' * (len(shape) - 1)}]")
        if layout == "channel_slice":
            return sliced((shape[0], shape[1] + 8, *shape[2:]), f"[:, :{shape[1]}]")
    start += storage_offset
    length = start + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in strides:
        return sliced((length,), f".as_strided({shape}, {strides}, {start})")
    # Elements that share memory are written once.
    once = f"{name}[{', '.join(':' if stride else ':1' for stride in strides)}]"
    if not start and all(size > 1 for size, stride in zip(shape, strides, strict=True) if not stride):
        return f"{once}.{_DENSE}.expand({shape})"
    distinct = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
    memory = f"{name}.new_full(({length},), {GAP_VALUE:g}).as_strided({distinct}, {strides}, {start})"
    return f"{memory}.copy_({once}).as_strided({shape}, {strides}, {start})"
