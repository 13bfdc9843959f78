"""The end of a command that made a run: its report, its screen and its exit status."""

from pathlib import Path

import typer

from bnaudit import store
from bnaudit.cli import terminal
from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.screen import screen
from bnaudit.conclusion.summary import summary_of
from bnaudit.errors import EXIT_GATE_FAILED, EXIT_OF_OUTCOME, NothingMeasuredError
from bnaudit.report import write_report
from bnaudit.results import RunData


def conclude(run: RunData, folder: Path, as_json: bool, *, exit_zero: bool = False) -> None:
    conclusion = Conclusion.of(run)
    write_report([run], folder / store.REPORT)
    if as_json:
        terminal.print_json(summary_of(run))
    else:
        terminal.show(screen(conclusion, folder / store.REPORT, terminal.console().width))
    if run.shard is not None:
        return
    if all(m.is_declined for m in run.measurements):
        raise NothingMeasuredError(
            f"nothing could be measured: {run.results[0].path}: {run.results[0].reason}"
        )
    if conclusion.is_survey or conclusion.outcome == "pass":
        return
    for objection in conclusion.objections if as_json else ():
        terminal.say(f"{objection.outcome.upper()}: ", objection.text, stderr=True)
    if not exit_zero:
        raise typer.Exit(EXIT_GATE_FAILED if run.strictness else EXIT_OF_OUTCOME[conclusion.outcome])
