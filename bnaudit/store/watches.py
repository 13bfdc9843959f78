"""The folder that a watch writes, and as much of its summary as a sweep reads."""

import os
from pathlib import Path

from bnaudit.errors import InputError
from bnaudit.store.files import PAGE, REPORT, FileKind, FolderKind, writing
from bnaudit.store.versioned import StoredFormat
from bnaudit.system.records import Record

FORMAT = StoredFormat("bnaudit-watch", "watch", {"version": 1})
SUMMARY, WORST_CALL = "watch.json", "worst_call.pt"
WATCH_FOLDER = FolderKind(FileKind("a watch", f'"{FORMAT.name}"'), SUMMARY, (REPORT, WORST_CALL))


class _Summary(Record, frozen=True):
    shapes: dict[str, dict[str, tuple[tuple[int, ...], ...]]]  # by op and mode


def launched_rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started several."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None


def folder_of_rank(out: Path, rank: int | None) -> Path:
    return out if rank is None else out / f"rank-{rank}"


def claim_folder(out: Path, rank: int | None, *, overwrite: bool) -> None:
    """Refuse this rank's folder, or remove the earlier watch, whose pass must not outlive a run that dies.

    The first rank also removes those that a run with another number of ranks left.
    """
    own = folder_of_rank(out, rank)
    WATCH_FOLDER.check(own, overwrite=overwrite)
    if not overwrite:
        return
    size = os.environ.get("WORLD_SIZE", "")
    taken = {folder_of_rank(out, each) for each in range(int(size))} if rank == 0 and size.isdecimal() else ()
    others = [] if rank else [folder for folder in (out, *out.glob("rank-*")) if folder not in taken]
    for folder in (own, *others):
        if (folder / SUMMARY).is_file() and not WATCH_FOLDER.kind.is_foreign(folder / SUMMARY):
            with writing(folder):
                if not PAGE.is_foreign(folder / REPORT):
                    (folder / REPORT).unlink(missing_ok=True)
                for name in (WORST_CALL, SUMMARY):
                    (folder / name).unlink(missing_ok=True)


def watched_shapes(place: Path, op: str) -> dict[str, tuple[tuple[int, ...], ...]]:
    """The shapes in `train` and in `eval`, from a watch's folder or its summary."""
    shapes = FORMAT.read(place / SUMMARY if place.is_dir() else place, _Summary).shapes
    if op not in shapes:
        others = f"; give --op {' or '.join(shapes)}" if shapes else ""
        raise InputError(f"{place} holds no shapes, since that watch saw no call of {op}{others}")
    return shapes[op]
