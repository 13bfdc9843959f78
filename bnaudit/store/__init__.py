"""Files: reading those that bnaudit stored, writing without losing anything, and opening users' tensors."""

from bnaudit.store.files import REPORT
from bnaudit.store.runs import (
    HEADER,
    MEASUREMENTS,
    RUN_FOLDER,
    RunFolder,
    read_run,
    run_folder,
    write_run,
)

__all__ = [
    "HEADER",
    "MEASUREMENTS",
    "REPORT",
    "RUN_FOLDER",
    "RunFolder",
    "read_run",
    "run_folder",
    "write_run",
]
