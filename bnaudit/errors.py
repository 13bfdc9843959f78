"""The failures that are the user's to fix, and the exit status of each."""

import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

EXIT_GATE_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_NOTHING_MEASURED = 3
EXIT_BUG = 4
EXIT_OF_OUTCOME = {"pass": 0, "fail": EXIT_GATE_FAILED, "inconclusive": EXIT_NOTHING_MEASURED}
DEFAULT_TIMEOUT = 120.0  # seconds after which a call of a kernel counts as hung


class InputError(ValueError):
    """Bad usage or input. The message is one line that names the cause."""


class NothingMeasuredError(RuntimeError):
    """The request was well formed, but there was nothing here to measure."""


def warn(message: str) -> None:
    """Of what a pass left out, to the caller's caller. `-W error` must not turn the pass into a failure."""
    try:
        warnings.warn(message, stacklevel=3)
    except UserWarning:
        warnings.showwarning(message, UserWarning, __file__, 0, line="")


def unknown(kind: str, given: object, known: Iterable[str]) -> InputError:
    options = list(known)
    close = get_close_matches(str(given), options, n=1)
    hint = f"did you mean {close[0]}? " if close else ""
    return InputError(f"unknown {kind} {given!r}: {hint}choose from {', '.join(options)}")


def listed(given: object) -> list[str]:
    """Flatten one name, several, or comma-separated ones."""
    items = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    return [part.strip() for item in items for part in str(item).split(",")]


def choose(kind: str, given: object, known: Sequence[str]) -> tuple[str, ...]:
    """The members of `known` that `given` names, in the order of `known`. Naming none means all."""
    spelled = {name.replace("-", "_"): name for name in known}
    chosen = set()
    for name in listed(given):
        plain = name.lower().replace("-", "_")
        if plain not in spelled:
            raise unknown(kind, name, known)
        chosen.add(spelled[plain])
    return tuple(name for name in known if name in chosen or not chosen)
