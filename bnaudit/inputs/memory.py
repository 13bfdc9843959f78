"""Laying tensors out in memory, between guard zones."""

import ctypes
import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bnaudit.cases.case import GAP_VALUE, GUARD, Case
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.cases.strides import element_strides
from bnaudit.floats.arrays import Array, bits, encode, format_of, same_bits
from bnaudit.floats.formats import Format
from bnaudit.norms.outputs import RUNNING_STATISTICS

_ALIGNMENT = 64  # as torch's allocator gives; kernels may count on it
_PIECE_BYTES = 1 << 16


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
def _encoded(value: float, fmt: Format) -> Array:
    return encode(value, fmt)


class _Placed(NamedTuple):
    memory: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Array, name: str, storage_offset: int) -> "_Placed":
        strides, offset = element_strides(name, tensor.shape)
        offset += storage_offset
        if not tensor.size or (name == "contiguous" and not offset):
            return cls(tensor.reshape(-1), tensor.shape, strides, 0)
        length = (
            offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        )
        placed = cls(_aligned(length, tensor.dtype), tensor.shape, strides, offset)
        if length > tensor.size:
            placed.memory[:] = _encoded(GAP_VALUE, format_of(tensor))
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

    def guarded(self, fill: float) -> Array:
        """A copy of its memory, with guard zones. The second holds a read of it as though it were dense."""
        length = self.memory.size
        memory = _aligned(max(length, self.offset + math.prod(self.shape)) + 2 * GUARD, self.memory.dtype)
        memory[:GUARD] = memory[GUARD + length :] = _encoded(fill, format_of(memory))
        memory[GUARD : GUARD + length] = self.memory
        return memory

    def damage(self, memory: Array, fill: float) -> tuple[bool, str]:
        """Of a guarded copy: whether its elements have changed, and where anything else has."""
        body, filler = memory[GUARD : GUARD + self.memory.size], _encoded(fill, format_of(memory)).tobytes()
        zones = {"before": memory[:GUARD], "after": memory[GUARD + body.size :]}
        overrun = next((where for where, zone in zones.items() if zone.tobytes() != filler * zone.size), "")
        if _same_memory(body, self.memory):
            return False, overrun
        gaps = body.copy()
        self.view(gaps)[...] = self.view(self.memory)
        is_changed = not same_bits(self.view(body), self.view(self.memory))
        return is_changed, overrun or ("" if _same_memory(gaps, self.memory) else "next to")


class StridedCase:
    """Contiguous values, laid out and to be called as a recipe says.

    It hands out copies, and can tell what a kernel did to one.
    """

    def __init__(self, values: Case, recipe: Recipe) -> None:
        # One copy of a wider case stays contiguous. Its path lays out the whole.
        strides = Strides() if values.width else recipe.strides
        self._placed = {
            name: _Placed.of(tensor, strides.of(name), recipe.storage.of(name))
            for name, tensor in values.tensors().items()
        }
        self._fills = {name: math.nan if name in recipe.nan_around else GAP_VALUE for name in self._placed}
        self._values = replace(
            values,
            storage_offsets={name: placed.offset for name, placed in self._placed.items() if placed.offset},
            layout=recipe.layout,
            **{name: getattr(recipe, name) for name in ("frozen", "autograd", "normalized_axes", "sequence")},
        )

    def copy(self) -> tuple[Case, dict[str, Array]]:
        """A private case, and the memory beneath each of its tensors."""
        memories, views, guards = {}, dict[str, Any](), {}
        for name, placed in self._placed.items():
            memories[name] = placed.guarded(self._fills[name])
            views[name] = placed.view(memories[name][GUARD:])
            guards[name] = memories[name].size - GUARD - placed.memory.size
        # A path widens one copy into tensors of its own, so guard zones would only travel with it.
        return replace(self._values, **views, guards={} if self._values.width else guards), memories

    def damage(self, memories: dict[str, Array]) -> tuple[list[str], list[str]]:
        """The inputs that changed, but for running statistics; and any writes outside, as in "after x"."""
        found = {name: p.damage(memories[name], self._fills[name]) for name, p in self._placed.items()}
        return (
            [
                name
                for name, (is_changed, _) in found.items()
                if is_changed and name not in RUNNING_STATISTICS
            ],
            [f"{where} {name}" for name, (_, where) in found.items() if where],
        )
