"""`bnaudit.load`: opening a stored sweep, watch or model audit."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from bnaudit import store
from bnaudit.errors import InputError
from bnaudit.store.audits import AUDIT_FOLDER
from bnaudit.store.watches import WATCH_FOLDER

if TYPE_CHECKING:
    from bnaudit.model.result import ModelAudit
    from bnaudit.report.interactive import Run
    from bnaudit.watching.result import WatchResult


def watch_or_audit(place: str | os.PathLike[str]) -> "WatchResult | ModelAudit | None":
    """The one that is in this folder, or in this JSON file."""
    path = Path(place).expanduser()
    for kind in (WATCH_FOLDER, AUDIT_FOLDER):
        file = path / kind.main if path.is_dir() else path
        if file.is_file() and (
            file.name == kind.main or (file.suffix == ".json" and not kind.kind.is_foreign(file))
        ):
            from bnaudit.model.result import read_audit
            from bnaudit.watching.result import read_watch

            return read_watch(file) if kind is WATCH_FOLDER else read_audit(file)
    if ranks := sorted(path.glob(f"rank-*/{WATCH_FOLDER.main}")):
        raise InputError(f"{place} holds a watch for each rank; give one, such as {ranks[0].parent}")
    return None


def load(folder: str | os.PathLike[str]) -> "Run | WatchResult | ModelAudit":
    """Open a stored sweep, watch or model audit. Raises ValueError if it is missing or damaged."""
    from bnaudit.report.interactive import Run

    return watch_or_audit(folder) or Run(store.read_run(folder), store.run_folder(folder))
