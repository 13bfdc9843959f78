"""A case as torch tensors, strides and all, on any device. Import this only inside a path's functions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from bnaudit.cases.case import AuditLimitError, Case, Outputs, first_channels
from bnaudit.cases.strides import element_strides
from bnaudit.floats.arrays import Array
from bnaudit.floats.formats import BF16
from bnaudit.norms.outputs import OUTPUTS, RUNNING_STATISTICS
from bnaudit.results.measurement import DEVICE_FULL

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """Every transfer between the host and a device goes through here."""
    return tensor.to(device, copy=True)


def _storage(array: Array, offset: int) -> torch.Tensor:
    """The memory beneath an array, from `offset` elements before its first to its last. It is not copied."""
    size = array.itemsize
    length = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)) // size
    start = as_strided(array, (2,), (-offset * size,))[1:]
    return _shared(as_strided(start, (offset + length,), (size,)))


def _shared(array: Array) -> torch.Tensor:
    if array.dtype == BF16.long_name:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch(array: Array, device: str = "cpu", storage_offset: int = 0) -> torch.Tensor:
    """The array with the same strides, as far into its storage. On the CPU it shares the array's memory."""
    if device == "cpu" and not storage_offset:
        return _shared(array)
    # Tensor.to would make a tensor dense and drop its offset, so move the memory beneath it instead.
    strides = [stride // array.itemsize for stride in array.strides]
    storage = _storage(array, storage_offset)
    storage = storage if device == "cpu" else moved(storage, device)
    return storage.as_strided(array.shape, strides, storage_offset).detach()


def tensors_of(case: Case, device: str = "cpu") -> dict[str, torch.Tensor]:
    offsets = case.storage_offsets
    return {name: to_torch(array, device, offsets.get(name, 0)) for name, array in case.tensors().items()}


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).cpu().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16.long_name)
    return tensor.numpy()


def equal_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compared where they are. Unlike values, the bits of two NaNs can be equal."""
    return torch.equal(*(t.detach().resolve_neg().view(_INTEGERS[t.itemsize]) for t in (first, second)))


def _repeats(tensor: torch.Tensor, distinct: int) -> bool:
    rows = tensor if tensor.ndim > 1 else tensor[None]
    return equal_bits(rows[:, distinct:], rows[:, :-distinct])


def _widened(copy: torch.Tensor, width: int, layout: str) -> torch.Tensor:
    axis = int(copy.ndim > 1)
    channels = torch.arange(width, device=copy.device) % copy.shape[axis]
    if not axis or layout == "contiguous":
        return copy.index_select(axis, channels)
    wide = copy.movedim(1, -1).contiguous().index_select(-1, channels).movedim(-1, 1)
    return wide.as_strided(wide.shape, element_strides(layout, tuple(wide.shape))[0]).detach()


class OnDevice:
    """A case's tensors by name. Channels that repeat are repeated, and then compared, on the device."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._is_host = case, device == "cpu"
        self.tensors = tensors_of(case, device)
        # What each must still be after the call. The executor itself watches the host's memory.
        self._before = {}
        if case.width:
            self._before = self.tensors
            self.tensors = {name: _widened(t, case.width, case.layout) for name, t in self._before.items()}
        elif not self._is_host:
            self._before = {name: _whole_storage(t).clone() for name, t in self.tensors.items()}
        # Views of their own, since a kernel may give the caller's tensor other memory or another shape.
        self._now = {name: self.tensors[name].detach() for name in self._before}

    def outputs(self, results: Mapping[str, torch.Tensor | None]) -> Outputs:
        """The results on the host, with the inputs that the call changed."""
        one_copy = bool(self._case.width) and all(self._is_repeated(*item) for item in results.items())
        arrays = {
            name: None if tensor is None else self._fetched(tensor, one_copy)
            for name, tensor in results.items()
        }
        return Outputs(arrays, one_copy=one_copy, changed=tuple(filter(self._is_changed, self._before)))

    def _fetched(self, tensor: torch.Tensor, one_copy: bool) -> Array:
        tensor = first_channels(tensor.detach(), self._case.channels) if one_copy else tensor.detach()
        return to_numpy(tensor if self._is_host else moved(tensor, "cpu"))

    def _is_repeated(self, name: str, tensor: torch.Tensor | None) -> bool:
        shape = (self._case.width,) if OUTPUTS[name].per_channel else self._now["x"].shape
        if tensor is None or tensor.shape != shape or tensor.layout != torch.strided:
            return False
        return (
            tensor.dtype.is_floating_point and tensor.itemsize > 1 and _repeats(tensor, self._case.channels)
        )

    def _is_changed(self, name: str) -> bool:
        now, before, distinct = self._now[name], self._before[name], self._case.channels
        if self._case.width:
            is_same = _repeats(now, distinct) and equal_bits(first_channels(now, distinct), before)
            return not is_same and name not in RUNNING_STATISTICS
        if name in RUNNING_STATISTICS:  # only the gaps between their elements must stay
            before.as_strided(now.shape, now.stride(), now.storage_offset()).copy_(now)
        return not equal_bits(_whole_storage(now), before)


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA and Triton say so with a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


@contextmanager
def on_device(case: Case, device: str) -> Iterator[OnDevice]:
    """Declines a case that is too large for the device."""
    try:
        yield OnDevice(case, device)
    except RuntimeError as error:
        if device != "cpu" and is_out_of_memory(error):
            raise AuditLimitError(DEVICE_FULL) from error
        raise
