"""Opening .npz, .safetensors and .pt files, and folders of .npy files. Nothing in a file is ever executed."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import IO, Any

from numpy.lib import format as npy

from bnaudit.engine.capacity import available_bytes
from bnaudit.errors import InputError

MOST_BYTES = 16 << 30
SUFFIXES = (".npz", ".safetensors", ".pt", ".pth")
_DEEPEST_NESTING = 4


@dataclass(frozen=True)
class StoredValue:
    """A stored value that has not been read yet, so that extra keys cost nothing, whatever they hold."""

    declared_bytes: Callable[[], int]
    load: Callable[[], Any]


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror or error}") from None
    except Exception as error:  # each library fails in its own ways on a damaged file
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{what} is truncated or damaged: {cause}") from None


def _refuse_too_large(declared: int, file: Path) -> None:
    if declared > MOST_BYTES:
        raise InputError(
            f"{file} declares {declared >> 30:,} GiB of tensors, and the limit is {MOST_BYTES >> 30} GiB; "
            "channels are independent, so check a few at a time"
        )
    if declared > 1 << 28 and declared > (free := available_bytes()):
        raise InputError(
            f"{file} declares {declared / 2**30:.1f} GiB of tensors, and {free / 2**30:.1f} GiB is free"
        )


def load(entries: Mapping[str, StoredValue], keys: Iterable[str], file: Path) -> dict[str, Any]:
    """Read these keys, unless together they declare more than the limit."""
    wanted, declared, values = list(keys), 0, {}
    for key in wanted:
        with _reading(f"{key} in {file}"):
            declared += entries[key].declared_bytes()
    _refuse_too_large(declared, file)
    for key in wanted:
        with _reading(f"{key} in {file}"):
            values[key] = entries[key].load()
    return values


def _npy_entry(opener: Callable[[], IO[bytes]], stored_bytes: int, label: str) -> StoredValue:
    def sizes() -> tuple[int, int]:
        with opener() as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
            if dtype.hasobject:
                raise InputError(f"{label} is a pickled object, which is never loaded; save a numeric array")
            return abs(math.prod(shape)) * dtype.itemsize, stored_bytes - stream.tell()

    def read() -> Any:
        declared, present = sizes()
        if present < declared:
            raise InputError(f"{label} is truncated: it has {present:,} of its {declared:,} bytes")
        with opener() as stream:
            return npy.read_array(stream, allow_pickle=False)

    return StoredValue(lambda: sizes()[0], read)


def _npy_entries(
    members: Iterable[tuple[str, Callable[[], IO[bytes]], int]], file: Path
) -> dict[str, StoredValue]:
    return {
        name[: -len(".npy")]: _npy_entry(opener, size, f"{name} in {file}")
        for name, opener, size in members
        if name.lower().endswith(".npy")
        and not PurePosixPath(name).name.startswith(".")  # macOS adds ._x.npy
    }


def _known(value: Any, size: int = 0) -> StoredValue:
    return StoredValue(lambda: size, lambda: value)


def _torch_entries(file: Path, archive: zipfile.ZipFile) -> dict[str, StoredValue]:
    members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise InputError(
            f"{file} is TorchScript; save a dict of tensors with torch.save or torch::pickle_save"
        )
    _refuse_too_large(sum(member.file_size for member in members), file)
    import torch

    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            stored = torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} holds more than tensors and plain values, and unrestricted pickle is never loaded; "
            "save a dict of torch tensors"
        ) from None
    if not isinstance(stored, Mapping):
        raise InputError(f"{file} holds a {type(stored).__name__}, not a dict of named tensors")
    entries: dict[str, StoredValue] = {}
    seen = set()

    def add(mapping: Mapping[Any, Any], prefix: str, depth: int) -> None:
        seen.add(id(mapping))
        for key, value in mapping.items():
            if isinstance(value, Mapping) and depth < _DEEPEST_NESTING and id(value) not in seen:
                add(value, f"{prefix}{key}.", depth + 1)
            elif value is not None:  # an expanded tensor can be far larger than its file
                size = value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0
                entries[f"{prefix}{key}"] = _known(value, size)

    add(stored, "", 0)
    return entries


def _safetensors_entries(file: Path, stack: ExitStack) -> dict[str, StoredValue]:
    try:
        from safetensors import safe_open
    except ImportError:
        raise InputError(f"reading {file} needs safetensors: pip install 'bnaudit[safetensors]'") from None
    opened = stack.enter_context(safe_open(str(file), "numpy"))

    def declared_bytes(key: str) -> int:
        view = opened.get_slice(key)
        return int(math.prod(view.get_shape())) * {"16": 2, "32": 4, "64": 8}.get(view.get_dtype()[-2:], 1)

    def read(key: str) -> Any:
        if not opened.get_slice(key).get_dtype().startswith(("BF16", "F8")):
            return opened.get_tensor(key)
        with safe_open(str(file), "pt") as in_torch:  # NumPy lacks these formats
            return in_torch.get_tensor(key)

    keys = opened.keys()
    metadata = {key: _known(text) for key, text in (opened.metadata() or {}).items()}
    return metadata | {key: StoredValue(partial(declared_bytes, key), partial(read, key)) for key in keys}


def _entries(file: Path, stack: ExitStack) -> dict[str, StoredValue]:
    if file.is_dir():
        files = [member for member in sorted(file.iterdir()) if member.is_file()]
        return _npy_entries(((f.name, partial(FileIO, f), f.stat().st_size) for f in files), file)
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is neither a file nor a folder")
    with file.open("rb") as stream:
        start = stream.read(9)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        archive = stack.enter_context(zipfile.ZipFile(file))
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            return _torch_entries(file, archive)
        return _npy_entries(
            ((m.filename, partial(archive.open, m), m.file_size) for m in archive.infolist()), file
        )
    if start[8:] == b"{":
        return _safetensors_entries(file, stack)
    if start.startswith(npy.MAGIC_PREFIX):
        raise InputError(f"{file} holds one array; give the folder that holds x.npy, y.npy and the rest")
    if start.startswith(b"\x80"):  # torch's own restricted loader has had holes in this older format
        raise InputError(
            f"{file} is a pickle or an old .pt, which is never loaded; save it again with torch.save"
        )
    what = "not an .npz, .safetensors or .pt file, or a folder of .npy files" if start else "empty"
    raise InputError(f"{file} is {what}")


@contextmanager
def open_dump(file: Path) -> Iterator[dict[str, StoredValue]]:
    """What a file holds, by key. Its first bytes tell its format, whatever its name."""
    with ExitStack() as stack:
        with _reading(file):
            entries = _entries(file, stack)
        yield entries
