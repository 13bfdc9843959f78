"""A dump's tensors by key, within the size that `check` takes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnaudit.errors import InputError
from bnaudit.store import tensor_files
from bnaudit.store.tensor_files import StoredValue

MOST_BYTES = 16 << 30
_DEEPEST_NESTING = 4


def is_nothing(value: object) -> bool:
    """Whether it is None, or the (None,) that a hook is given for a gradient that is not wanted."""
    return value is None or (isinstance(value, tuple) and len(value) == 1 and value[0] is None)


def _flattened(
    mapping: Mapping[Any, Any], prefix: str, seen: set[int], depth: int = 0
) -> Iterator[tuple[str, Any]]:
    seen.add(id(mapping))
    for key, value in mapping.items():
        if isinstance(value, Mapping) and depth < _DEEPEST_NESTING and id(value) not in seen:
            yield from _flattened(value, f"{prefix}{key}.", seen, depth + 1)
        elif isinstance(value, tuple | list) and len(value) > 1 and any(getattr(v, "ndim", 0) for v in value):
            yield from ((f"{prefix}{key}.{i}", item) for i, item in enumerate(value) if item is not None)
        elif not is_nothing(value):
            yield f"{prefix}{key}", value


@contextmanager
def open_dump(file: Path) -> Iterator[dict[str, StoredValue]]:
    """What a file holds. The keys of a nested dict are joined with dots."""
    try:
        with tensor_files.open_tensors(file, most_bytes=MOST_BYTES) as contents:
            if not isinstance(contents, dict):
                raise InputError(
                    f"{file} holds one array or list, not a dict of named tensors; "
                    "save a dict, or give the folder that holds x.npy, y.npy and the rest"
                )
            loaded = {key: stored.load() for key, stored in contents.items() if stored.is_loaded}
            unread = {key: stored for key, stored in contents.items() if not stored.is_loaded}
            yield {key: StoredValue.of(value) for key, value in _flattened(loaded, "", set())} | unread
    except tensor_files.TooLargeError as error:
        raise InputError(f"{error}; channels are independent, so check a few at a time") from None


def load(entries: Mapping[str, StoredValue], keys: Iterable[str], file: Path) -> dict[str, Any]:
    return tensor_files.load(entries, keys, file, MOST_BYTES)
