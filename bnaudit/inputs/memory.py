"""Laying tensors out in memory."""

import ctypes
import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import Recipe, StorageOffsets, Strides
from bnaudit.cases.strides import element_strides
from bnaudit.floats.arrays import Array, bits, encode, format_of
from bnaudit.floats.formats import Format
from bnaudit.norms.outputs import RUNNING_STATISTICS

_ALIGNMENT = 64  # as torch's allocator gives; kernels may count on it
_PIECE_BYTES = 1 << 16
GAP_VALUE = 77.0  # before and between the elements of a sliced tensor, so that reading a gap shows


def _aligned(length: int, dtype: np.dtype[np.generic]) -> Array:
    raw = np.empty(length * dtype.itemsize + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # far quicker than raw.ctypes
    return np.ndarray(length, dtype, raw, -address % _ALIGNMENT)


def _same_memory(a: Array, b: Array) -> bool:
    """Whether the bytes are equal. It goes in pieces, which stay in the cache and need no temporary."""
    if a.nbytes <= _PIECE_BYTES:
        return a.tobytes() == b.tobytes()
    step = _PIECE_BYTES // a.itemsize
    return all(a[i : i + step].tobytes() == b[i : i + step].tobytes() for i in range(0, a.size, step))


@cache
def _gap(fmt: Format) -> Array:
    return encode(GAP_VALUE, fmt)


class _Placed(NamedTuple):
    memory: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Array, name: str, storage_offset: int) -> "_Placed":
        strides, offset = element_strides(name, tensor.shape)
        offset += storage_offset
        if name == "contiguous" and not offset:
            return cls(tensor.reshape(-1), tensor.shape, strides, offset)
        length = (
            offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        )
        placed = cls(_aligned(length, tensor.dtype), tensor.shape, strides, offset)
        if length > tensor.size:
            placed.memory[:] = _gap(format_of(tensor))
        view = bits(placed.view(placed.memory))
        if tensor.ndim > 1 and tensor.shape[1] < 16 and math.prod(tensor.shape) > 4096:
            for channel in range(tensor.shape[1]):  # NumPy is slow when the innermost axis is short
                view[:, channel] = bits(tensor)[:, channel]
        else:
            view[...] = bits(tensor)
        return placed

    def view(self, memory: Array) -> Array:
        size = memory.itemsize
        return np.ndarray(
            self.shape, memory.dtype, memory, self.offset * size, [s * size for s in self.strides]
        )


class StridedCase:
    """A case in its strides. It hands out copies, and can tell what a kernel did to one."""

    def __init__(self, values: Case, strides: Strides, storage: StorageOffsets) -> None:
        # One copy of a wider case stays contiguous. Its path lays out the whole.
        self._placed = {
            name: _Placed.of(tensor, "contiguous" if values.width else strides.of(name), storage.of(name))
            for name, tensor in values.tensors().items()
        }
        offsets = {name: placed.offset for name, placed in self._placed.items() if placed.offset}
        self._values = replace(values, storage_offsets=offsets, layout=strides.layout)

    @classmethod
    def of(cls, values: Case, recipe: Recipe) -> "StridedCase":
        """Contiguous values, laid out and to be called as the recipe says."""
        called = replace(values, frozen=recipe.frozen, autograd=recipe.autograd)
        return cls(called, recipe.strides, recipe.storage)

    def copy(self) -> tuple[Case, dict[str, Array]]:
        """A private case, and the memory beneath each of its tensors."""
        memories = {}
        for name, placed in self._placed.items():
            memories[name] = _aligned(placed.memory.size, placed.memory.dtype)
            memories[name][:] = placed.memory
        views = {name: self._placed[name].view(memory) for name, memory in memories.items()}
        return replace(self._values, **views), memories  # type: ignore[arg-type]

    def changed(self, memories: dict[str, Array]) -> list[str]:
        """The tensors that differ from the original, leaving aside the running statistics' own elements."""
        changed = []
        for name, placed in self._placed.items():
            memory = memories[name]
            if name in RUNNING_STATISTICS:
                if memory.size == placed.shape[0]:  # it has no gaps
                    continue
                memory = memory.copy()
                placed.view(memory)[...] = placed.view(placed.memory)
            if not _same_memory(memory, placed.memory):
                changed.append(name)
        return changed
