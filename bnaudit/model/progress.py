"""The audit's progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from bnaudit.wording import printable


class Bar:
    """Counts steps, and says what within the step is running. In a log, each step is one line."""

    def __init__(self, progress: Progress, logs: bool) -> None:
        self._progress, self._logs = progress, logs
        self._task = progress.add_task("", total=None)
        self._step, self._begun = "", 0

    def expect(self, steps: int | None) -> None:
        self._progress.update(self._task, total=steps)

    def begin(self, mode: str, done: int) -> None:
        self._step = f"{mode} step {done + 1}"
        self._progress.update(self._task, completed=self._begun)
        self._begun += 1
        if self._logs:
            self._progress.console.print(self._step)

    def say(self, doing: str) -> None:
        self._progress.update(
            self._task, description=printable(f"{self._step}: {doing}" if self._step else doing)
        )


@contextmanager
def progress_bar(shown: bool) -> Iterator[Bar]:
    console = Console(stderr=True, highlight=False)
    is_live = console.is_terminal or console.is_jupyter
    doing = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
    columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TimeElapsedColumn(), doing)
    with Progress(
        *columns, console=console, transient=True, expand=True, disable=not (shown and is_live)
    ) as progress:
        yield Bar(progress, logs=shown and not is_live)
