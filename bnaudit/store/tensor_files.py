"""Opening users' .npy, .npz, .safetensors and .pt files. Nothing in a file is ever executed."""

import math
import pickle
import pickletools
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

from bnaudit.errors import InputError
from bnaudit.system.extras import require
from bnaudit.system.machine import available_bytes

SUFFIXES = (".npz", ".safetensors", ".pt", ".pth")  # of the files that hold several named tensors
_SAFE_OLD_FORMAT = (
    "2.6"  # before this torch, its restricted loader could be made to run code (CVE-2025-32434)
)
_LONGEST_NONE = 512  # bytes


class TooLargeError(InputError):
    """The tensors are past the caller's limit."""


@dataclass(frozen=True)
class StoredValue:
    """A value that has not been read yet, so that extra keys cost nothing, whatever they hold."""

    declared_bytes: Callable[[], int]  # of memory that loading it takes
    load: Callable[[], Any]
    is_loaded: bool = False

    @classmethod
    def of(cls, value: Any) -> "StoredValue":
        """Wrap a value that is loaded already. An expanded tensor can be far larger than its file."""
        return cls(
            lambda: value.numel() * value.element_size() if hasattr(value, "numel") else 0,
            lambda: value,
            is_loaded=True,
        )


Contents = dict[str, StoredValue] | StoredValue  # by key, or one value with no name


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


def _refuse_too_large(declared: int, file: Path, most_bytes: float) -> None:
    if declared > most_bytes:
        raise TooLargeError(
            f"{file} declares {declared >> 30:,} GiB of tensors, and the limit is {most_bytes / 2**30:g} GiB"
        )
    if declared > 1 << 28 and declared > (free := available_bytes()):
        raise TooLargeError(
            f"{file} declares {declared / 2**30:.1f} GiB of tensors, and {free / 2**30:.1f} GiB is free"
        )


def load(
    entries: Mapping[str, StoredValue], keys: Iterable[str], file: Path, most_bytes: float = math.inf
) -> dict[str, Any]:
    """Read these keys, unless together they declare more than the limit, or than is free."""
    wanted, declared, values = list(keys), 0, {}
    for key in wanted:
        with _reading(f"{key} in {file}"):
            declared += entries[key].declared_bytes()
    _refuse_too_large(declared, file, most_bytes)
    for key in wanted:
        with _reading(f"{key} in {file}"):
            values[key] = entries[key].load()
    return values


def read_whole(file: Path) -> Any:
    """Everything in a file, as a dict or as one value. It is mapped into memory where its format allows."""
    with open_tensors(file, mapped=True) as contents, _reading(file):
        return load(contents, contents, file) if isinstance(contents, dict) else contents.load()


def _is_pickled_none(stream: IO[bytes]) -> bool:
    """Whether the rest of an .npy file is what np.savez makes of None. The pickle is parsed, and not run."""
    try:
        steps = [opcode.name for opcode, _, _ in pickletools.genops(stream.read(_LONGEST_NONE))]
    except ValueError:
        return False
    steps = [name for name in steps if name not in ("MEMOIZE", "BINPUT")]
    return steps[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]


def _npy_entry(opener: Callable[[], IO[bytes]], stored_bytes: int, label: str) -> StoredValue:
    def sizes() -> tuple[int, int | None]:
        """The bytes declared and those present, of which None has none."""
        with opener() as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
            if dtype.hasobject and _is_pickled_none(stream):
                return 0, None
            if dtype.hasobject:
                raise InputError(f"{label} is a pickled object, which is never loaded; save a numeric array")
            return abs(math.prod(shape)) * dtype.itemsize, stored_bytes - stream.tell()

    def read() -> Any:
        declared, present = sizes()
        if present is None:
            return None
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


def _mapped(read: Callable[[], Any]) -> StoredValue:
    return StoredValue(lambda: 0, read)


def _torch_contents(file: Path, mapped: bool) -> Contents:
    import torch

    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            # Only a name can be mapped.
            stored = torch.load(
                file if mapped else stream, map_location="cpu", weights_only=True, mmap=mapped
            )
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} is damaged, or holds objects besides tensors and numbers, which are never loaded; "
            "save a dict of torch tensors"
        ) from None

    def held(value: Any) -> StoredValue:
        return _mapped(lambda: value) if mapped else StoredValue.of(value)

    return (
        {str(key): held(value) for key, value in stored.items()}
        if isinstance(stored, Mapping)
        else held(stored)
    )


def _old_torch_contents(file: Path) -> Contents:
    import torch

    if torch.__version__ < _SAFE_OLD_FORMAT:
        raise InputError(
            f"{file} is a pickle or a .pt from before torch 1.6, which is never loaded by torch "
            f"{torch.__version__}, as that could run code; upgrade to torch {_SAFE_OLD_FORMAT} or newer"
        )
    return _torch_contents(file, mapped=False)


def _zip_contents(file: Path, stack: ExitStack, mapped: bool, most_bytes: float) -> Contents:
    archive = stack.enter_context(zipfile.ZipFile(file))
    members = archive.infolist()
    if not any(member.filename.endswith("data.pkl") for member in members):
        return _npy_entries(((m.filename, partial(archive.open, m), m.file_size) for m in members), file)
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise InputError(
            f"{file} is TorchScript; save a dict of tensors with torch.save or torch::pickle_save"
        )
    mapped = mapped and file.suffix != ".safetensors"  # torch would go by that ending
    mapped = mapped and all(member.compress_type == zipfile.ZIP_STORED for member in members)
    if not mapped:
        _refuse_too_large(sum(member.file_size for member in members), file, most_bytes)
    return _torch_contents(file, mapped)


def _safetensors_contents(file: Path, stack: ExitStack, mapped: bool) -> Contents:
    safe_open = require("safetensors", "safetensors", f"reading {file}").safe_open
    opened = stack.enter_context(safe_open(str(file), "pt" if mapped else "numpy"))
    keys = opened.keys()
    if mapped:
        return {key: _mapped(partial(opened.get_tensor, key)) for key in keys}

    def declared_bytes(key: str) -> int:
        view = opened.get_slice(key)
        return int(math.prod(view.get_shape())) * {"16": 2, "32": 4, "64": 8}.get(view.get_dtype()[-2:], 1)

    def read(key: str) -> Any:
        if not opened.get_slice(key).get_dtype().startswith(("BF16", "F8")):
            return opened.get_tensor(key)
        with safe_open(str(file), "pt") as in_torch:  # NumPy lacks these formats
            return in_torch.get_tensor(key)

    metadata = {key: StoredValue.of(text) for key, text in (opened.metadata() or {}).items()}
    return metadata | {key: StoredValue(partial(declared_bytes, key), partial(read, key)) for key in keys}


def _contents(file: Path, stack: ExitStack, mapped: bool, most_bytes: float) -> Contents:
    if file.is_dir():
        files = [member for member in sorted(file.iterdir()) if member.is_file()]
        return _npy_entries(((f.name, partial(FileIO, f), f.stat().st_size) for f in files), file)
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is neither a file nor a folder")
    with file.open("rb") as stream:
        start = stream.read(9)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip_contents(file, stack, mapped, most_bytes)
    if start[8:] == b"{":
        return _safetensors_contents(file, stack, mapped)
    if start.startswith(npy.MAGIC_PREFIX):
        _npy_entry(partial(FileIO, file), file.stat().st_size, str(file)).declared_bytes()  # refuses a pickle
        return _mapped(partial(npy.open_memmap, file, mode="r"))
    if start.startswith(pickle.PROTO):
        return _old_torch_contents(file)
    raise InputError(
        f"{file} is {'not a tensor file (.npz, .safetensors, .pt or .npy)' if start else 'empty'}"
    )


@contextmanager
def open_tensors(file: Path, *, mapped: bool = False, most_bytes: float = math.inf) -> Iterator[Contents]:
    """Open a file, or a folder of .npy files. Its first bytes tell its format, whatever its name.

    `mapped` leaves large tensors on disk, for data that is read a batch at a time. It may import torch.
    """
    with ExitStack() as stack:
        with _reading(file):
            contents = _contents(file, stack, mapped, most_bytes)
        yield contents
