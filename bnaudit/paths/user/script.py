"""The lines of a finding's script that load a user's kernel."""

import os
from pathlib import Path

from bnaudit.paths.standalone import functions_in
from bnaudit.paths.user import interpreter
from bnaudit.paths.user.declaration import Declaration

_HERE = Path(__file__).parent


def loading_lines(variable: str, source: str, name: str, loaded: str = "") -> str:
    """They leave the object in `variable`. `loaded` is the source of one that the script has already."""
    # Users' text enters the script only through repr().
    location, _, attribute = source.removesuffix(interpreter.SUFFIX).rpartition(":")
    first, *rest = attribute.split(".")
    if not source:
        lines = [
            f"def {variable}(*arguments, **keywords):  # from a notebook or a closure, so paste it here",
            f"    print({f'Paste the {variable} {name} into this script.'!r})",
            "    sys.exit(2)",
        ]
    elif location.endswith(".py") and location == loaded.rpartition(":")[0]:
        lines = [f"{variable} = names[{first!r}]"]
    elif location.endswith(".py"):
        lines = [
            "import runpy",
            f"sys.path.insert(0, {str(Path(location).resolve().parent)!r})",
            f"{variable} = (names := runpy.run_path({location!r}))[{first!r}]",
        ]
    else:
        lines = [
            "import importlib",
            f"sys.path.insert(0, {os.getcwd()!r})",
            f"{variable} = getattr(importlib.import_module({location!r}), {first!r})",
        ]
    if interpreter.is_interpreted(source):
        lines[:0] = functions_in(_HERE / "interpreter.py")["interpret"], "interpret()"
    return "\n".join([*lines, *(f"{variable} = getattr({variable}, {part!r})" for part in rest)])


def loading_script(source: str, name: str, declared: Declaration, expression: str) -> str:
    """It defines a function named as the op, with the source of whichever adapters `expression` calls."""
    lines = [loading_lines("kernel", source, name)]
    if declared.backward:
        lines.append("backward = kernel.backward" if source else "backward = kernel  # and this one too")
    lines += [text for name, text in functions_in(_HERE / "adapters.py").items() if f"{name}(" in expression]
    if declared.conventions.momentum_weights_old:
        if expression != "kernel":
            lines.append(f"kernel = {expression}")
        expression = (
            "lambda *a, **k: kernel(*a[:6], 1 - a[6], a[7], **k)  # its momentum weights the old value"
        )
    return "\n".join([*lines, f"{declared.op} = {expression}", ""])
