"""What each process of a rehearsal spends. It is written at once, since workers end by being killed."""

import os
from pathlib import Path

import numpy as np

FOLDER = "BNAUDIT_REHEARSAL_LEDGER"
COUNTERS = ("calls", "sessions", "records", "sent", "fetched")


class Ledger:
    def __init__(self):
        self._file = Path(os.environ[FOLDER], str(os.getpid()))
        self._counts = np.memmap(self._file.with_suffix(".counts"), np.int64, "w+", shape=len(COUNTERS))
        self._compiled = set()

    def add(self, counter, amount=1):
        self._counts[COUNTERS.index(counter)] += amount

    def compiled(self, key):
        if key not in self._compiled:
            self._compiled.add(key)
            with self._file.with_suffix(".compiled").open("a") as file:
                print(key, file=file)


def spent(folder):
    """Each process's counters, and all that was compiled. A disk cache serves what two processes compile."""
    counts = [np.fromfile(file, np.int64).tolist() for file in Path(folder).glob("*.counts")]
    compiled = {key for file in Path(folder).glob("*.compiled") for key in file.read_text().splitlines()}
    return [dict(zip(COUNTERS, own, strict=True)) for own in counts], compiled
