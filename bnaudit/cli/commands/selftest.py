from typing import TYPE_CHECKING, Annotated

import typer

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED

if TYPE_CHECKING:
    from bnaudit.selftest.scoreboard import Scoreboard


def _print_scoreboard(board: "Scoreboard") -> None:
    from bnaudit.cli import terminal
    from bnaudit.selftest.scoreboard import CHECKS

    dtypes = dict.fromkeys(entry.dtype for entry in board.entries)
    kernels = terminal.table("kernel", "its fault", *dtypes)
    for name, cause in dict.fromkeys((entry.kernel, entry.cause) for entry in board.entries):
        cells = {e.dtype: terminal.verdict(e.verdict) for e in board.entries if e.kernel == name}
        kernels.add_row(name, cause or "none", *(cells.get(dtype, "-") for dtype in dtypes))
    terminal.console().print(kernels)
    for entry in (entry for entry in board.faulty if entry.naming != "right"):
        terminal.say(f"{entry.kernel} in {entry.dtype} was given: {', '.join(entry.named) or 'no cause'}")
    terminal.say("")
    checks = terminal.table("check", "faults caught", "false alarms", right_from=1)
    for check in board.checks:
        caught, alarms = board.caught(check), board.false_alarms(check)
        checks.add_row(CHECKS[check], f"{caught} of {len(board.faulty)}", f"{alarms} of {len(board.sound)}")
    terminal.console().print(checks)
    terminal.say("Causes named: ", ", ".join(f"{count} {naming}" for naming, count in board.causes.items()))


def command(
    dtype: options.Dtypes = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only these kernels of the catalogue. Repeatable."),
    ] = None,
    preset: Annotated[str, typer.Option(metavar="NAME", help="quick, default or deep.")] = "quick",
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    no_compare: Annotated[bool, typer.Option("--no-compare", help="Leave out the usual checks.")] = False,
    as_json: options.Json = False,
) -> None:
    """Test the auditor on seeded faults, beside the usual checks.

    Exits 1 on a missed fault or a false alarm, or if under 90% of causes are right or over 2% wrong.
    """
    from bnaudit.cli import terminal
    from bnaudit.engine.request import SweepRequest
    from bnaudit.errors import listed
    from bnaudit.selftest.scoreboard import selftest
    from bnaudit.system.progress import progress_bar

    request = SweepRequest(dtype=dtype, preset=preset, seed=seed, jobs=jobs)
    with progress_bar() as progress:
        board = selftest(request, listed(only), not no_compare, progress)
    if as_json:
        terminal.print_json(board.to_json())
    else:
        _print_scoreboard(board)
    if failures := list(board.failures()):
        for line in failures:
            terminal.say("selftest failed: ", line, stderr=True)
        raise typer.Exit(EXIT_GATE_FAILED)
