"""The folder that a watch writes, and as much of its summary as a sweep reads."""

import os
from dataclasses import dataclass
from pathlib import Path

from bnaudit.errors import InputError
from bnaudit.store.files import REPORT, FileKind, FolderKind
from bnaudit.store.versioned import StoredFormat

FORMAT = StoredFormat("bnaudit-watch", "watch", {"version": 1})
SUMMARY, WORST_CALL = "watch.json", "worst_call.pt"
WATCH_FOLDER = FolderKind(FileKind("a watch", f'"{FORMAT.name}"'), SUMMARY, (REPORT, WORST_CALL))


@dataclass(frozen=True)
class _Summary:
    shapes: dict[str, dict[str, tuple[tuple[int, ...], ...]]]  # by op and mode


def launched_rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started several."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None


def folder_of_rank(out: Path, rank: int | None) -> Path:
    return out if rank is None else out / f"rank-{rank}"


def watched_shapes(place: Path, op: str) -> dict[str, tuple[tuple[int, ...], ...]]:
    """The shapes in `train` and in `eval`, from a watch's folder or its summary."""
    shapes = FORMAT.read(place / SUMMARY if place.is_dir() else place, _Summary).shapes
    if op not in shapes:
        others = f"; give --op {' or '.join(shapes)}" * bool(shapes)
        raise InputError(f"{place} holds no shapes, since that watch saw no call of {op}{others}")
    return shapes[op]
