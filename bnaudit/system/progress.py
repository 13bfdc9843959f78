"""Showing how far a long job has come, on stderr."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from bnaudit.wording import printable

if TYPE_CHECKING:
    import rich.progress

T = TypeVar("T")

_LOG_SECONDS = 60  # between lines, so that a CI job does not look hung


class Progress:
    """Counts the steps of one stage after another. This one shows nothing."""

    def __init__(self) -> None:
        self.prefix = ""  # of each stage's name, for a job that goes through its stages several times
        self.stages: list[str] = []  # that the job will go through, if that is known
        self.shows_early_findings = False

    def start(self, stage: str, total: int | None = None) -> None:
        """Begin a stage of `total` steps."""

    def advance(self) -> None:
        """Count one step as done."""

    def detail(self, text: str) -> None:
        """Say what is running within the step."""

    def say(self, text: str) -> None:
        """Show a line that stays."""

    def track(self, stage: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yield the items as the steps of a stage."""
        self.start(stage, total)
        for item in items:
            yield item
            self.advance()


class _Bar(Progress):
    """A bar in a terminal or a notebook, and a line a minute in a log."""

    def __init__(self, bar: "rich.progress.Progress") -> None:
        super().__init__()
        self._bar, self._task = bar, bar.add_task("", total=None, detail="")
        self._logged, self.shows_early_findings = time.monotonic(), True

    def start(self, stage: str, total: int | None = None) -> None:
        place = f"stage {self.stages.index(stage) + 1} of {len(self.stages)}:" if stage in self.stages else ""
        self._bar.remove_task(self._task)  # a total cannot be made unknown again
        self._task = self._bar.add_task(
            " ".join(filter(None, (self.prefix, place, stage))), total=total, detail=""
        )

    def advance(self) -> None:
        self._bar.advance(self._task)
        self._log()

    def detail(self, text: str) -> None:
        self._bar.update(self._task, detail=printable(text))
        self._log()

    def say(self, text: str) -> None:
        self._bar.console.print(printable(text), soft_wrap=True)

    def _log(self) -> None:
        if self._bar.disable and time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged, (task,) = time.monotonic(), self._bar.tasks
            state = task.fields["detail"] or f"{task.percentage:.0f}% done"
            self._bar.console.print(f"Still running: {task.description}, {state}")


@contextmanager
def progress_bar(shown: bool = True) -> Iterator[Progress]:
    if not shown:
        yield Progress()
        return

    from rich import progress as columns
    from rich.console import Console
    from rich.table import Column

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(bar_width=30),
        columns.MofNCompleteColumn(),
        columns.TimeRemainingColumn(compact=True),
        columns.TextColumn("left"),
        columns.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
        console=console,
        transient=True,
        expand=True,
        redirect_stdout=False,  # it carries --json
        disable=not (console.is_terminal or console.is_jupyter),
    ) as bar:
        yield _Bar(bar)
