from pathlib import Path
from typing import Annotated

import typer

from bnaudit.errors import InputError

SIDE_BY_SIDE = Path("bnaudit-runs.html")


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Stored runs, the oldest first.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html|DIR",
            help=f"Where to write. By default RUN/index.html, or for several runs {SIDE_BY_SIDE}.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file even if it is not one of bnaudit's pages.")
    ] = False,
) -> None:
    """Write the HTML report of a stored sweep, watch or model audit, or set several sweeps side by side."""
    from bnaudit import store
    from bnaudit.cli import terminal
    from bnaudit.report import write_report
    from bnaudit.store.files import PAGE
    from bnaudit.stored import watch_or_audit

    others = [(run, found) for run in runs if (found := watch_or_audit(run))]
    if others and len(runs) > 1:
        raise InputError(f"only sweeps can be set side by side, and {others[0][0]} is not one")
    stored = [] if others else [store.read_run(run) for run in runs]
    folders = [store.run_folder(run) for run in runs]
    place = out.expanduser() if out else folders[0] if len(runs) == 1 else SIDE_BY_SIDE
    is_file = place.suffix.lower() in (".html", ".htm") and not place.is_dir()
    file = place if is_file else place / store.REPORT
    PAGE.check(file, overwrite=overwrite)
    if others:
        others[0][1].to_html(file, overwrite=True)
        terminal.show(repr(others[0][1]))
    else:
        write_report(stored, file, _names(folders))
    terminal.say(f"Report: {file}")


def _names(folders: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell the runs apart."""
    paths = [folder.resolve().parts for folder in folders]
    length = 1
    while len({parts[-length:] for parts in paths}) < len(set(paths)):
        length += 1
    return [str(Path(*parts[-length:])) for parts in paths]
