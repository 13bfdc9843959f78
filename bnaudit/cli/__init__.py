"""The `bnaudit` command. Each module in `commands` is a subcommand, and imports its needs only when run."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated

import typer

from bnaudit.cli import commands
from bnaudit.errors import EXIT_BAD_INPUT, EXIT_BUG, EXIT_NOTHING_MEASURED, InputError, NothingMeasuredError
from bnaudit.system.version import __version__

_FIRST = ("sweep", "paths", "report", "replay", "compare", "merge")
_EXIT_STATUSES = (
    "Exit status: 0 done; 1 your kernel or a gate failed; 2 bad usage or input; "
    "3 inconclusive, or nothing could be measured; 4 a bug in bnaudit."
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bnaudit {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure how accurate a batch-norm kernel really is, and why."""


def _application() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        epilog=_EXIT_STATUSES,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    names = [module.name for module in iter_modules(commands.__path__)]
    for name in sorted(names, key=lambda name: (*_FIRST, name).index(name)):
        module = import_module(f"{commands.__name__}.{name}")
        summary = re.split(r"(?<=\.)\s", module.command.__doc__)[0]
        app.command(name, short_help=summary, context_settings=getattr(module, "CONTEXT", None))(
            module.command
        )
    return app


def _complain(message: object, status: int) -> int:
    from bnaudit.wording import printable

    print(f"bnaudit: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)
    return status


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        command = typer.main.get_command(_application())
        status = command.main(
            list(arguments) or ["--help"], "bnaudit", standalone_mode=False, obj=list(arguments)
        )
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except InputError as error:
        return _complain(error, EXIT_BAD_INPUT)
    except NothingMeasuredError as error:
        return _complain(error, EXIT_NOTHING_MEASURED)
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except Exception as error:
        if hasattr(error, "format_message"):  # the parser's own errors, whose class typer does not export
            return _complain(error.format_message(), EXIT_BAD_INPUT)
        traceback.print_exc()
        return _complain("this is a bug in bnaudit; please report it with the traceback above", EXIT_BUG)


class _Outlasting(io.TextIOWrapper):
    """A stream that discards its output once the reader has gone, as `head` does.

    The command then ends with its own status. rich and click would make it 1, which means a failed gate.
    """

    def write(self, text: str) -> int:
        with self._outlasting():
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with self._outlasting():
            super().flush()

    @contextmanager
    def _outlasting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


def main() -> None:
    if sys.argv[1:2] == ["watch"]:  # whose script gets the interpreter as it is
        sys.exit(run(sys.argv[1:]))
    sys.stdout, sys.stderr = (
        _Outlasting(stream.buffer, stream.encoding, "backslashreplace", line_buffering=True)
        for stream in (sys.stdout, sys.stderr)
    )
    sys.setswitchinterval(0.0005)  # or a worker's answer waits 5 ms for a thread that is computing
    gc.set_threshold(20_000, 20, 100)  # a run's many records hold no cycles, and are slow to search for them
    atexit.register(gc.freeze)  # nor need they be searched as the interpreter ends
    sys.exit(run(sys.argv[1:]))
