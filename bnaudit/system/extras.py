"""Optional dependencies, and what to say when one is missing."""

from importlib import import_module
from typing import Any

from bnaudit.errors import InputError
from bnaudit.wording import one_line


class MissingExtraError(InputError, ImportError):
    """Bad input to a command, and a failed import to a Python caller."""


def install_hint(extra: str) -> str:
    """How to install one of the extras in pyproject.toml. bnaudit is not on PyPI."""
    return f"in a clone of bnaudit, run: pip install '.[{extra}]'"


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module that an extra brings. `purpose` completes "... needs MODULE"."""
    try:
        return import_module(module)
    except Exception as error:  # a torchvision built for another torch raises RuntimeError
        package = module.partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in (package, module)
        trouble = "" if is_absent else f", which does not load ({one_line(error)})"
        raise MissingExtraError(f"{purpose} needs {package}{trouble}; {install_hint(extra)}") from error
