"""The parameters and buffers that a kernel and its reference share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.nn import Module
from torch.nn.parameter import is_lazy

from bnaudit.bounds.calls import Function, Tensors
from bnaudit.errors import InputError
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.norms.tensor_names import recognise


def _state_of(function: Function) -> Tensors:
    if not isinstance(function, Module):
        return {}
    tensors: Tensors = dict(function.named_parameters()) | dict(function.named_buffers())
    if any(map(is_lazy, tensors.values())):
        raise InputError(
            f"{type(function).__name__} has parameters that are not yet made; call it once first"
        )
    return tensors


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")  # which torch.compile puts in


def _place(module: Function, key: str) -> tuple[Module, str]:
    assert isinstance(module, Module)
    path, _, name = key.rpartition(".")
    return module.get_submodule(path), name


def _pairs(reference: Module, own: Tensors) -> dict[str, str]:
    """The kernel's key for each of the reference's: by name, by meaning, and for the rest in order."""
    theirs, pairs = _state_of(reference), dict[str, str]()

    def unpaired() -> tuple[list[str], list[str]]:
        return [key for key in theirs if key not in pairs], [key for key in own if key not in pairs.values()]

    for meaning in (_plain, recognise):
        for key in filter(meaning, unpaired()[0]):
            alike = (
                o for o in unpaired()[1] if meaning(o) == meaning(key) and own[o].shape == theirs[key].shape
            )
            if other := next(alike, None):
                pairs[key] = other
    left, others = unpaired()
    if [theirs[key].shape for key in left] == [own[key].shape for key in others]:
        pairs |= dict(zip(left, others, strict=True))
    # A kernel that lacks some has folded them into others, which may have kept their names.
    needed = (*dict(reference.named_parameters()), *(k for k in theirs if recognise(k) in RUNNING_STATISTICS))
    return pairs if all(key in pairs for key in needed) else {}


class ModuleState:
    """Those of the reference; or if only the kernel is a module, of that. A function may capture them."""

    def __init__(self, kernel: Function, reference: Function) -> None:
        self.is_of_reference = isinstance(reference, Module)
        self._kernel, self._owner = kernel, reference if self.is_of_reference else kernel
        self._keys = {_plain(key): key for key in _state_of(self._owner)}
        self.tensors = {_plain(key): tensor for key, tensor in _state_of(self._owner).items()}
        own, self.keys = _state_of(kernel), self._keys  # the kernel's key for each tensor that it has
        if isinstance(reference, Module) and kernel is not reference:
            self.keys = {_plain(key): other for key, other in _pairs(reference, own).items()}
        self.unpaired = {key: tensor for key, tensor in own.items() if key not in self.keys.values()}

    @property
    def is_shared(self) -> bool:
        """Whether both are sure to compute with whatever values these are given."""
        return self.is_of_reference and bool(self.keys) and not self.unpaired

    def _slots(self, in_kernel: bool) -> list[tuple[str, Function, str]]:
        if in_kernel and (self.keys or self.unpaired):
            return [(name, self._kernel, key) for name, key in self.keys.items()]
        return [(name, self._owner, key) for name, key in self._keys.items()]

    def places(self) -> Iterator[tuple[str, str, str]]:
        """Each tensor's name, whether it is in the kernel or the reference, and its key there."""
        for name, module, key in dict.fromkeys((*self._slots(False), *self._slots(True))):
            yield name, "kernel" if module is self._kernel else "reference", key

    @contextmanager
    def holding(self, values: Tensors, *, in_kernel: bool) -> Iterator[Callable[[], Tensors]]:
        """Put these values in place, and the user's own back afterwards. It yields what reads the tensors."""
        given = [(name, module, key, values[name]) for name, module, key in self._slots(in_kernel)]
        for key, tensor in self.unpaired.items() if in_kernel else ():
            given.append(
                ("", self._kernel, key, tensor.detach().clone().requires_grad_(tensor.requires_grad))
            )
        places = [_place(module, key) for _, module, key, _ in given]
        tensors = [getattr(*place) for place in places]
        before = [(tensor.data, tensor.requires_grad) for tensor in tensors]
        try:
            for (*_, value), tensor in zip(given, tensors, strict=True):
                tensor.data, tensor.requires_grad = value.detach(), value.requires_grad
            yield lambda: {
                name: getattr(*place) for (name, *_), place in zip(given, places, strict=True) if name
            }
        finally:
            for place, tensor, (data, requires_grad) in zip(places, tensors, before, strict=True):
                tensor.data, tensor.requires_grad = data, requires_grad
                setattr(*place, tensor)
