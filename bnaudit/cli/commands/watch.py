import json
import os
import shlex
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED, EXIT_NOTHING_MEASURED, InputError

if TYPE_CHECKING:
    from bnaudit.watching.watch import Watch

CONTEXT = {"allow_interspersed_args": False}  # all that follows the script is its own


def _reference(source: str, script: str, folder: Path) -> Any:
    """One in the script itself is looked up when it is needed, since importing the script would run it."""
    from bnaudit.paths.importing import import_source

    file, _, name = source.rpartition(":")
    if (folder / file).resolve() == (folder / script).resolve():
        return lambda *args, **kwargs: getattr(sys.modules["__main__"], name)(*args, **kwargs)
    return import_source(str(folder / source) if file.endswith(".py") else source)[0]


def command(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.")
    ] = None,
    as_module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    op: Annotated[
        list[str] | None,
        Option("--op", metavar="NAME", help="The ops to judge, or all. Repeatable.  [default: all]"),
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
    reference: Annotated[
        list[str] | None,
        Option(metavar="CLASS=FILE.py:NAME", help="What a class of layer should compute. Repeatable."),
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Exit 1 unless all that ran was judged, and is accurate.")
    ] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run your training script, and find what goes wrong around its norms. Options go before SCRIPT."""
    from bnaudit.cli.run_script import finish_script, once_imported, report_ending, run_script
    from bnaudit.norms.ops import parse_ops
    from bnaudit.store.watches import claim_folder, launched_rank
    from bnaudit.watching.abrupt_exit import before_abrupt_exit

    ops = parse_ops(op)
    if not as_module and not Path(script).is_file() and not (Path(script) / "__main__.py").is_file():
        hint = "; give the script itself, without python" if script.startswith("python") else ""
        raise InputError(f"there is no file {script}{hint}")
    if any(not all(each.partition("=")) for each in reference or ()):
        raise InputError("a reference is given as --reference CLASS=FILE.py:NAME")
    here = Path.cwd()
    folder = (out.expanduser() if out else options.new_folder("watch-")).absolute()
    claim_folder(folder, launched_rank(), overwrite=overwrite)
    started: list[Watch] = []
    stdout, process = sys.stdout, os.getpid()

    def start() -> None:
        from bnaudit.watching.replay.references import References
        from bnaudit.watching.watch import Watch

        given: Any = {
            kind: _reference(source, script, here)
            for kind, _, source in (each.partition("=") for each in reference or ())
        }
        line = shlex.join(["bnaudit", *context.obj])
        watch = Watch(
            None,
            folder,
            ops=ops,
            references=References(given),
            overwrite=overwrite,
            every=every,
            channels=channels,
            command=line,
        )
        started.append(watch.__enter__())

    def conclude(status: int, cut_off_by: str = "") -> int:
        """Once the watch has ended: from the script's status to the command's."""
        if as_json and started:
            print(json.dumps(started[0].summary(), indent=2, allow_nan=False), file=stdout, flush=True)
        if status:
            return status
        if not any(w.outcome == "fail" or any(layer.calls for layer in w.layers) for w in started):
            return EXIT_NOTHING_MEASURED
        return EXIT_GATE_FAILED if strict and not started[0].passed else 0

    status, ending = 0, None
    if as_json:
        sys.stdout = sys.stderr  # for good, since the script's objects may still print as they are freed
    with before_abrupt_exit(conclude), once_imported("torch", start):
        try:
            run_script(script, arguments or [], as_module=as_module)
        except BaseException as error:
            if isinstance(error, InputError) and not started:  # about a reference
                raise
            status, ending = report_ending(error), error
        try:
            finish_script()
        except KeyboardInterrupt as error:  # while it waited for a thread
            status, ending = report_ending(error), error
        import_module("torch")  # which starts the watch, if the script has not
        started[0].__exit__(None, ending, None)
    raise typer.Exit(conclude(status) if os.getpid() == process else status)
