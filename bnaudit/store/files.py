"""Writing files, and deciding whether a place may be written to. Nothing of the user's is ever lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bnaudit.errors import InputError


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Report an OSError as bad input that names the place."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {place}: {error.strerror or error}") from None


def _check_regular(file: Path) -> None:
    """Refuse a folder, a device or a pipe, which an atomic write would replace and not write to."""
    if file.exists() and not file.is_file():
        raise InputError(
            f"cannot write to {file}: it is {'a folder' if file.is_dir() else 'not a regular file'}"
        )


def write_atomically(file: Path, content: str | bytes) -> None:
    """Write a file and any folders above it. Readers see the old one or the new, even on a full disk."""
    temporary = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with writing(file):
        _check_regular(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)


def nearest_existing(place: Path) -> Path:
    return next(p for p in (place, *place.absolute().parents) if os.path.exists(p))


def _check_writable(place: Path, folder: Path) -> None:
    nearest = nearest_existing(folder)
    if not nearest.is_dir():
        raise InputError(f"cannot write to {place}: {'it' if nearest == place else nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {place}: {nearest} is not writable")


@dataclass(frozen=True)
class FileKind:
    """A file that bnaudit writes."""

    noun: str  # with its article
    mark: str  # text that every such file holds
    within: int = 1 << 24  # bytes from the start. A formatter may move a JSON file's mark to its end

    def is_foreign(self, file: Path) -> bool:
        """Whether something else is there, which writing would destroy."""
        if not file.is_file():
            return file.exists()
        with writing(file), file.open("rb") as stream:
            content = stream.read(self.within)
        return bool(content) and self.mark.encode() not in content

    def check(self, file: Path, *, overwrite: bool, option: str = "--overwrite") -> None:
        """Refuse a place that cannot be written, or without `overwrite` one that holds another's file.

        An earlier file of this kind can be made again from a run, so it is replaced freely.
        """
        _check_regular(file)
        _check_writable(file, file.parent)
        if not overwrite and self.is_foreign(file):
            raise InputError(
                f"{file} is not {self.noun} that bnaudit wrote; choose another place, or pass {option}"
            )


PAGE = FileKind("a page", '<meta name="generator" content="bnaudit ', within=1000)
REPORT = "index.html"  # the page in a folder of results


@dataclass(frozen=True)
class FolderKind:
    """A folder that bnaudit writes, which one file in it identifies."""

    kind: FileKind
    main: str
    others: tuple[str, ...]  # globs for what else bnaudit may write or remove there

    def check(self, folder: Path, *, overwrite: bool, option: str = "--overwrite") -> bool:
        """Refuse a place that cannot be written, or where something would be lost. Says if it holds one.

        An earlier result is replaced only with `overwrite`, and another's files never.
        """
        _check_writable(folder, folder)
        main, noun = folder / self.main, self.kind.noun
        if not main.exists():
            foreign = sorted(path.name for pattern in self.others for path in folder.glob(pattern))
        else:
            known = {self.main: self.kind} | ({REPORT: PAGE} if REPORT in self.others else {})
            foreign = [name for name, kind in known.items() if kind.is_foreign(folder / name)]
        if foreign:
            raise InputError(
                f"{folder} holds {foreign[0]}, which is not part of {noun}; choose another --out"
            )
        if main.exists() and not overwrite:
            raise InputError(f"{folder} already holds {noun}; choose another --out, or pass {option}")
        return main.exists()
