import shlex
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED, EXIT_NOTHING_MEASURED, InputError

if TYPE_CHECKING:
    from bnaudit.model.watching.watch import Watch

CONTEXT = {"allow_interspersed_args": False}  # all that follows the script is its own


def command(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.")
    ] = None,
    as_module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    op: Annotated[
        list[str] | None,
        Option("--op", metavar="NAME", help="The ops to judge, or all. Repeatable.  [default: batch_norm]"),
    ] = None,
    every: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Judge each layer every N steps.  [default: as 1% of the time allows]"
        ),
    ] = None,
    channels: Annotated[
        int | None, Option(metavar="N", min=1, help="Channels to take from a call.  [default: 2 to 16]")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Exit 1 unless every layer is accurate.")] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run your training script, and judge the batch-norm calls that it makes. Options go before SCRIPT."""
    from bnaudit.cli.script import once_imported, report_ending, run_script
    from bnaudit.ops import parse_ops
    from bnaudit.store.watches import WATCH_FOLDER, folder_of_rank, launched_rank

    ops = parse_ops(op)
    if not as_module and not Path(script).is_file():
        hint = "; give the script itself, without python" * script.startswith("python")
        raise InputError(f"there is no file {script}{hint}")
    folder = (out.expanduser() if out else options.new_folder("watch-")).absolute()
    WATCH_FOLDER.check(folder_of_rank(folder, launched_rank()), overwrite=overwrite)
    started: list[Watch] = []
    status = 0
    with ExitStack() as stack:

        def start() -> None:
            from bnaudit.model.watching.watch import Watch

            line = shlex.join(["bnaudit", *context.obj])
            watch = Watch(
                None, folder, ops=ops, overwrite=overwrite, every=every, channels=channels, command=line
            )
            started.append(stack.enter_context(watch))

        ending: BaseException | None = None
        try:
            with once_imported("torch", start), redirect_stdout(sys.stderr) if as_json else nullcontext():
                run_script(script, arguments or [], as_module=as_module)
        except BaseException as error:
            status, ending = report_ending(error), error
        if not started:
            start()
        stack.__exit__(type(ending) if ending else None, ending, None)
    (watched,) = started
    if as_json:
        from bnaudit.cli.terminal import print_json

        print_json(watched.summary())
    if not status and not any(layer.calls for layer in watched.layers):
        status = EXIT_NOTHING_MEASURED
    raise typer.Exit(status or EXIT_GATE_FAILED * (strict and not watched.passed))
