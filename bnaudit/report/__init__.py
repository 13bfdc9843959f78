"""Runs as one HTML file. `page` and `embedding` also serve bnaudit's other pages."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bnaudit.errors import InputError
from bnaudit.results import RunData


def write_report(runs: Sequence[RunData], file: Path, names: Sequence[str] = ()) -> None:
    """One run in full; or several side by side, oldest first and under `names`, and then the last in full."""
    if len(ops := {run.plan.op for run in runs}) > 1:
        raise InputError(f"these runs are of {' and '.join(sorted(ops))}, so they share no case")
    with _collector_paused():
        # Imported here, so that a page without plots does not wait for matplotlib.
        from bnaudit.report.assembly import report_page
        from bnaudit.store.files import write_atomically

        write_atomically(file, report_page(runs, names))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, whose passes over a run's many records cost a seventh of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
