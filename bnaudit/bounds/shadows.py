"""The exact values and bounds that go with tensors. They belong to a storage, so a view needs no rule."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bnaudit.bounds.bounded import Bounded, half_ulp, is_discrete, is_half


class Place(NamedTuple):
    """A tensor of a run, in terms that hold for another run on the same arguments."""

    origin: int  # the write that computed its values, before any cast or copy
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]  # its shape, strides and storage offset


@dataclass
class _Shadow:
    """Each part is flat, and as long as the storage. A discrete tensor holds its own exact value."""

    dtype: torch.dtype
    parts: list[Tensor | None]  # the value and the two bounds
    origin: int


def _view(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _length(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.itemsize)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() == _length(tensor) and 0 not in tensor.stride()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((_length(tensor),), (1,), 0)


def _steps(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    """Whether their storages hold the same elements in the same order."""
    is_alike = first.shape == second.shape and _steps(first) == _steps(second)
    return is_alike and _fills_storage(first) and _fills_storage(second)


class Shadows:
    """A tensor with no shadow is exact. `pinned` has the kernel's own values, to stand in for some."""

    def __init__(self, pinned: dict[Place, Tensor]) -> None:
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, _Shadow] = WeakKeyDictionary()
        self._pinned, self._writes = pinned, 0

    def is_exact(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() not in self._shadows

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """That it was computed in, whatever it is viewed as."""
        return self._shadows.get(tensor.untyped_storage(), tensor).dtype

    def read(self, tensor: Tensor) -> Bounded:
        tensor = tensor.detach()
        if (shadow := self._shadows.get(tensor.untyped_storage())) is None:
            return Bounded(tensor, eager=tensor)
        value, arithmetic, rounding = (None if part is None else _view(part, tensor) for part in shadow.parts)
        stored = tensor.dtype if is_half(tensor.dtype) else None
        return Bounded(tensor if value is None else value, arithmetic, rounding, stored, tensor)

    def result(self, tensor: Tensor) -> Bounded:
        """As it is returned, which leaves its last rounding to be counted apart."""
        return self.read(tensor)._replace(stored=None, eager=None)

    def place_of(self, tensor: Tensor) -> Place | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Place(shadow.origin, geometry) if shadow else None

    def forget(self, tensor: Tensor) -> None:
        self._shadows.pop(tensor.untyped_storage(), None)

    def write(self, tensor: Tensor, result: Bounded, copied: Tensor | None = None) -> None:
        """`tensor` has its eager value already. The parts of `result` become its own."""
        self._writes += 1
        parts: list[Tensor | None] = [*result[:3]]
        if is_discrete(tensor.dtype):
            tensor.detach().copy_(result.value)
            parts[0] = None
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None or _fills_storage(tensor):
            shadow = self._shadows[tensor.untyped_storage()] = _Shadow(tensor.dtype, [None] * 3, 0)
        for at, part in enumerate(parts):
            shadow.parts[at] = self._written(shadow.parts[at], tensor, part, is_value=at == 0)
        source = self.place_of(copied) if copied is not None and _lie_alike(tensor, copied) else None
        source = None if is_discrete(tensor.dtype) else source  # quantising makes another value
        shadow.origin = source.origin if source else self._writes
        for place, values in self._pinned.items():
            if place.origin == self._writes:
                self._pin(tensor, shadow, place, values)

    @staticmethod
    def _written(
        flat: Tensor | None, tensor: Tensor, part: Tensor | None, *, is_value: bool
    ) -> Tensor | None:
        if part is None:
            if flat is not None:
                _view(flat, tensor).zero_()
            return flat
        if flat is None and _lie_alike(part, tensor):
            return _flat(part)
        if flat is None:
            flat = _flat(tensor).to(part.dtype, copy=True) if is_value else part.new_zeros(_length(tensor))
        _view(flat, tensor).copy_(part)
        return flat

    @staticmethod
    def _pin(tensor: Tensor, shadow: _Shadow, place: Place, values: Tensor) -> None:
        """If the reference rounds a value only to return it, a kernel need not use it as rounded."""
        own = _flat(tensor) if shadow.parts[0] is None else shadow.parts[0]
        own.as_strided(*place.geometry).copy_(values)
        is_rounded = is_half(values.dtype) and values.dtype != tensor.dtype
        shadow.parts[1:] = None, half_ulp(own.float().abs(), values.dtype) if is_rounded else None
