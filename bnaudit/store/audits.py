"""The folder that a model's audit writes."""

from bnaudit.store.files import REPORT, FileKind, FolderKind
from bnaudit.store.versioned import StoredFormat

FORMAT = StoredFormat("bnaudit-model", "model audit", {"version": 1})
SUMMARY = "model.json"
AUDIT_FOLDER = FolderKind(FileKind("an audit", f'"{FORMAT.name}"'), SUMMARY, (REPORT,))
