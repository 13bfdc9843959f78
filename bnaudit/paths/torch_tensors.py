"""A case as torch tensors, strides and all, on any device. Import this only inside a path's functions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from numpy.lib.stride_tricks import as_strided

from bnaudit.cases.case import GUARD, AuditLimitError, Case, Outputs, first_channels
from bnaudit.cases.strides import element_strides
from bnaudit.floats.arrays import Array, dtype_named
from bnaudit.floats.tensors import equal_bits
from bnaudit.norms.outputs import OUTPUTS, RUNNING_STATISTICS
from bnaudit.results.measurement import DEVICE_FULL

_ONLY_IN_ML_DTYPES = ("bfloat16", "float8")  # how their names start
_USER_DEFINED = 2  # as NumPy marks those dtypes. Asking for the name is far slower


def moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """Every transfer between the host and a device goes through here."""
    return tensor.to(device, copy=True)


def _memory(array: Array, before: int, after: int) -> torch.Tensor:
    """The memory beneath an array, and so many elements on either side. It is not copied."""
    size = array.itemsize
    spans = ((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
    length = 1 + sum(spans) // size if array.size else 0
    start = as_strided(array, (2,), (-before * size,))[1:] if before else array
    return to_torch(as_strided(start, (before + length + after,), (size,)))


def to_torch(array: Array) -> torch.Tensor:
    """It shares the array's memory."""
    if array.dtype.isbuiltin == _USER_DEFINED:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _placed(case: Case, name: str, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor with its strides and storage offset, and the memory around it. On the CPU that is shared."""
    array, offset, after = getattr(case, name), case.storage_offsets.get(name, 0), case.guards.get(name, 0)
    before = GUARD if after and device != "cpu" else 0  # the host's own guard zone stays where it is
    # Tensor.to would make a tensor dense and drop its offset, so move the memory beneath it instead.
    memory = _memory(array, before + offset, after)
    memory = memory if device == "cpu" else moved(memory, device)
    strides = [stride // array.itemsize for stride in array.strides]
    storage = memory.untyped_storage()[before * array.itemsize :] if before else memory.untyped_storage()
    return memory.new_empty(0).set_(storage, offset, array.shape, strides), memory


def tensors_of(case: Case) -> dict[str, torch.Tensor]:
    return {name: _placed(case, name, "cpu")[0] for name in case.tensors()}


def in_called_shape(tensors: dict[str, torch.Tensor], case: Case) -> dict[str, torch.Tensor]:
    """With as many normalised axes as the kernel is to get."""
    if case.normalized_axes == 1:
        return tensors
    return {name: t.unflatten(-1, case.options()["normalized_shape"]).detach() for name, t in tensors.items()}


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).cpu().resolve_neg()
    if (name := str(tensor.dtype).removeprefix("torch.")).startswith(_ONLY_IN_ML_DTYPES):
        return (
            tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(dtype_named(name))
        )
    return tensor.numpy()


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
        placed = {name: _placed(case, name, device) for name in case.tensors()}
        self.tensors = {name: tensor for name, (tensor, _) in placed.items()}
        # What each must still be after the call. The executor itself watches the host's memory.
        self._before, self._memories = {}, {}
        if case.width:
            self._before = self.tensors
            self.tensors = {name: _widened(t, case.width, case.layout) for name, t in self._before.items()}
        elif not self._is_host:
            self._memories = {name: memory for name, (_, memory) in placed.items()}
            self._before = {name: memory.clone() for name, memory in self._memories.items()}
        # Views of their own, since a kernel may give the caller's tensor other memory or another shape.
        self._now = {name: self.tensors[name].detach() for name in self._before}

    def outputs(self, results: Mapping[str, torch.Tensor | None]) -> Outputs:
        """The results on the host, with the inputs that the call changed or wrote next to."""
        one_copy = bool(self._case.width) and all(self._is_repeated(*item) for item in results.items())
        arrays = {
            name: None if tensor is None else self._fetched(tensor, one_copy)
            for name, tensor in results.items()
        }
        changed = tuple(n for n in self._before if n not in RUNNING_STATISTICS and self._is_changed(n))
        overrun = tuple(f"next to {name}" for name in self._memories if self._is_overrun(name))
        return Outputs(arrays, one_copy=one_copy, changed=changed, overrun=overrun)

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

    def _elements_in(self, memory: torch.Tensor, name: str) -> torch.Tensor:
        """Of a copy of a tensor's memory. Those that share a place are there once."""
        now = self._now[name]
        shape = [size if step else min(size, 1) for size, step in zip(now.shape, now.stride(), strict=True)]
        start = now.storage_offset() + (GUARD if name in self._case.guards else 0)
        return memory.as_strided(shape, now.stride(), start)

    def _is_changed(self, name: str) -> bool:
        now, before, distinct = self._now[name], self._before[name], self._case.channels
        if self._case.width:
            return not (_repeats(now, distinct) and equal_bits(first_channels(now, distinct), before))
        return not equal_bits(*(self._elements_in(each, name) for each in (self._memories[name], before)))

    def _is_overrun(self, name: str) -> bool:
        expected, memory = self._before[name].clone(), self._memories[name]
        self._elements_in(expected, name).copy_(self._elements_in(memory, name))
        return not equal_bits(expected, memory)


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
