"""Samples and their labels from a tensor file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnaudit.errors import InputError
from bnaudit.model.data.batches import LABEL_KEYS, Batch, from_numpy
from bnaudit.store.tensor_files import read_whole

_INPUT_KEYS = ("x", "images", "inputs", "input", "pixel_values", "data", "arr_0")
_LABEL_KEYS = (*LABEL_KEYS, "y", "targets", "target", "arr_1")


def inputs_and_labels(file: Path) -> tuple[Any, Any]:
    """Samples along the first axis, and their class indices or None."""
    stored = read_whole(file)
    if isinstance(stored, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in stored), None)
        others = [key for key in stored if key != label_key]
        keys = others if len(others) == 1 else [key for key in _INPUT_KEYS if key in stored]
        if len(keys) != 1:
            raise InputError(
                f"{file} holds {', '.join(map(str, list(stored)[:8])) or 'nothing'}; call the input x"
            )
        stored = stored[keys[0]], stored.get(label_key)
    x, labels = stored if isinstance(stored, tuple | list) and len(stored) == 2 else (stored, None)
    if not isinstance(x, Tensor | np.ndarray) or x.ndim < 2 or 0 in x.shape:
        found = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise InputError(f"{file} must hold a tensor of shape (samples, ...), not {found}")
    if labels is None:
        return x, None
    classes = np.asarray(labels.detach().double() if isinstance(labels, Tensor) else labels)
    classes = classes[:, 0] if classes.shape == (len(x), 1) else classes
    if (
        classes.shape != (len(x),)
        or classes.dtype.kind not in "fiub"
        or np.any(classes != np.round(classes * 1.0))
    ):
        raise InputError(f"the labels in {file} must be {len(x)} class indices, one for each sample")
    return x, torch.from_numpy(classes.astype(np.int64))


def file_batches(x: Any, labels: Tensor | None, size: int, samples: int) -> Iterator[Batch]:
    for start in range(0, samples, size):
        rows = slice(start, min(start + size, samples))
        part = x[rows].detach() if isinstance(x, Tensor) else from_numpy(x[rows])
        yield Batch((part,), {}, None if labels is None else labels[rows])
