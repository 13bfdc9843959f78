"""The forms that users' batches come in, and the one form that the audit works on."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnaudit.errors import InputError
from bnaudit.tracing.nested_tensors import floats_in, map_tensors, tensors_in

NO_LABEL = -1
LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True, eq=False)
class Batch:
    """Arguments for the model's forward, on the CPU."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None = None  # class indices; a negative one marks a sample without a label
    vocabularies: frozenset[int] = frozenset()  # the sizes of the model's embedding tables

    @property
    def tokens(self) -> Tensor | None:
        """Its token ids, of shape (samples, length), if that is what the model takes."""
        first = tensors_in((self.args, self.kwargs))[0]
        ids = self.kwargs.get("decoder_input_ids", self.kwargs.get("input_ids", first))
        return ids if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None

    def first(self, fewest: int, elements: int) -> "Batch":
        """A copy of as many samples as fit in so many elements."""
        size, total = self.size, sum(tensor.numel() for tensor in tensors_in((self.args, self.kwargs)))
        count = max(fewest, elements * size // max(total, 1))
        args, kwargs, labels = map_tensors(
            lambda t: (t[:count] if t.shape[:1] == (size,) else t).clone(),
            (self.args, self.kwargs, self.labels),
        )
        return replace(self, args=args, kwargs=kwargs, labels=labels)

    @property
    def size(self) -> int:
        first = tensors_in((self.args, self.kwargs))[0]
        return len(first) if first.ndim else 1

    def inputs(self, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh copies, since a model may write to its input."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        return map_tensors(convert, self.args), map_tensors(convert, self.kwargs)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    if array.dtype.kind not in "fiub":
        raise InputError(f"an array of {array.dtype} cannot be a model's input")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return from_numpy(value)
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=tensor.is_inference()), value)


def _are_labels(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()


def _accepts(model: nn.Module, count: int) -> bool:
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # TorchScript
        return True
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _requires(model: nn.Module, count: int) -> bool:
    return _accepts(model, count) and not _accepts(model, count - 1)


def as_batch(given: Any, model: nn.Module, number: int) -> Batch:
    """Read `x`, `(x, labels)`, `(x1, x2, ...)` or a dict of keyword arguments."""
    labels = None
    if isinstance(given, Batch):
        batch = given
    elif isinstance(given, Mapping):
        kwargs = {key: _tensor(value) for key, value in given.items()}
        targets = [kwargs.pop(key) for key in LABEL_KEYS if key in kwargs]
        batch = Batch((), kwargs, next(filter(_are_labels, targets), None))
    else:
        args = [_tensor(value) for value in (given if isinstance(given, list | tuple) else [given])]
        if len(args) > 1 and not _requires(model, len(args)):
            if _are_labels(args[-1]):
                labels = args.pop()
            elif not _accepts(model, len(args)):
                args.pop()  # a target that is not a class
        batch = Batch(tuple(args), {}, labels)
    inputs = (batch.args, batch.kwargs)
    if not tensors_in(inputs):
        raise InputError(
            f"batch {number} is a {type(given).__name__} with no tensor in it; "
            "give x, (x, labels) or a dict of keyword arguments"
        )
    if not batch.size:
        raise InputError(f"batch {number} is empty")
    if not all(tensor.float().isfinite().all() for tensor in floats_in(inputs)):
        raise InputError(f"batch {number} holds NaN or inf")
    if batch.labels is not None and len(batch.labels) != batch.size:
        raise InputError(f"batch {number} has {batch.size} samples but {len(batch.labels)} labels")
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return replace(batch, vocabularies=frozenset(table.num_embeddings for table in tables))


def each_batch(given: Any) -> Iterable[Any]:
    """Wrap what can only be a single batch."""
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and _are_labels(_tensor(given[1]))
    if isinstance(given, Tensor | np.ndarray | Mapping) or (is_pair and not _are_labels(_tensor(given[0]))):
        return [given]
    if isinstance(given, torch.utils.data.Dataset) and not isinstance(given, Iterable):
        raise InputError("a Dataset gives samples, not batches; wrap it in a DataLoader")
    if not isinstance(given, Iterable):
        raise InputError(
            f"batches must be tensors, an iterable of them or a path, not {type(given).__name__}"
        )
    return given


def random_batches(shape: tuple[int, ...], size: int, samples: int, seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, samples, size):
        x = torch.randn(min(size, samples - start), *shape, generator=generator, dtype=torch.float32)
        yield Batch((x,), {})
