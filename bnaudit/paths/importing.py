"""Importing a user's code as `python FILE` would, and noting which of their files it loads.

The file's folder stays on sys.path, so the executor gives each folder worker processes of its own.
"""

import ast
import hashlib
import importlib
import importlib.machinery
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from bnaudit.errors import InputError
from bnaudit.wording import one_line

# torch is never the user's own code, even as a kernel.
_NEVER_OWN = {"torch", "numpy", "bnaudit", "bnaudit_reference", "__main__", *sys.stdlib_module_names}
_PRIVATE = "_bnaudit_user_"  # starts the name of a file's module, since the file may be called torch.py
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(file: str) -> bool:
    """Whether the file is part of Python or of an installed package, and not of the user's project."""
    in_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return in_site or file.startswith((_STANDARD_LIBRARY + os.sep, "<frozen"))


def file_digest(file: str) -> str:
    """Name a file's contents; empty if it cannot be read."""
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12]
    except OSError:
        return ""


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _location(module: object) -> str:
    """A module's file. It avoids attribute hooks, which may import more."""
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


class UserCode:
    """The modules that make up a user's kernel."""

    def __init__(self, folder: Path | None = None, package: str = "") -> None:
        self.digests: dict[str, str] = {}  # by file, of every module of the user's that has been loaded
        self._package = package if package not in _NEVER_OWN else ""  # own code, even where it is installed
        self._folder = folder

    def owns(self, file: str, module: str) -> bool:
        """Whether this module is the user's, and not a library that their code calls."""
        is_beside = self._folder is not None and Path(file).parent == self._folder
        return _top_level(module) == self._package or is_beside or not is_installed(file)

    def note(self, module: ModuleType | None) -> None:
        """Note a module that is loaded already, and those of the user's that its globals come from."""
        if module is None or not (file := _location(module)) or file in self.digests:
            return
        if _top_level(module.__name__) in _NEVER_OWN or not self.owns(file, module.__name__):
            return
        if digest := file_digest(file):
            self.digests[file] = digest
            for value in list(vars(module).values()):
                home = value if isinstance(value, ModuleType) else sys.modules.get(_module_of(value))
                self.note(home)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Note whatever the user's code imports meanwhile. Imports add to the end of sys.modules."""
        before = len(sys.modules)
        try:
            yield
        finally:
            if len(sys.modules) > before:
                for module in list(sys.modules.values())[before:]:
                    self.note(module)


@contextmanager
def forgetting_imports() -> Iterator[None]:
    """For a file that must be imported in the user's own process: its siblings are gone afterwards."""
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        folders = [os.path.abspath(entry) + os.sep for entry in sys.path if entry not in path]
        for name in sys.modules.keys() - known:
            file = _location(sys.modules[name])
            if name.startswith(_PRIVATE) or (file.startswith(tuple(folders)) and not is_installed(file)):
                del sys.modules[name]
        sys.path[:] = path


def _module_of(value: object) -> str:
    try:
        return str(value.__module__)
    except Exception:  # a proxy object may raise anything
        return ""


def absolute_source(source: str) -> str:
    """Check the form of FILE.py:NAME or MODULE:NAME, and make FILE independent of the working folder."""
    location, _, name = source.rpartition(":")
    if not location or not name:
        raise InputError(f"expected FILE.py:NAME or MODULE:NAME, not {source!r}")
    if not location.endswith(".py") and os.sep not in location:
        return source
    file = Path(location).expanduser().absolute()
    if not file.is_file():
        raise InputError(f"no such file: {location}")
    if file.suffix != ".py":
        raise InputError(f"{location} is not a .py file")
    return f"{file}:{name}"


def folder_of(source: object) -> Path | None:
    """That of the file in FILE.py:NAME. None for any other way of giving a kernel."""
    location = source.rpartition(":")[0] if isinstance(source, str) else ""
    return Path(location).resolve().parent if location.endswith(".py") else None


def import_source(source: str) -> tuple[Any, UserCode]:
    """The object that FILE.py:NAME or MODULE:NAME names, and the code that it is part of."""
    location, _, name = absolute_source(source).rpartition(":")
    try:
        module, code = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except (Exception, SystemExit) as error:
        cause = _relative_import_advice(error, Path(location), name) or one_line(error)
        raise InputError(f"cannot import {location}: {cause}") from error
    try:
        return reduce(getattr, name.split("."), module), code
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f"{location} has no {name!r}; it defines {', '.join(own[:12]) or 'no function'}"
        ) from None


def code_of(function: object) -> UserCode:
    """The code of a callable that this process has already."""
    module = _module_of(function)
    code = UserCode(package=_top_level(module))
    code.note(sys.modules.get(module))
    return code


def _import_module(name: str) -> tuple[ModuleType, UserCode]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    code = UserCode(package=_top_level(name))
    with code.running():
        module = importlib.import_module(name)
    code.note(module)
    return module, code


def _import_file(given: Path) -> tuple[ModuleType, UserCode]:
    file = given.resolve()  # as Python does, so that a link finds the siblings of its target
    for sibling in pkgutil.iter_modules([str(file.parent)]):
        other = "" if sibling.name in _NEVER_OWN else _location(sys.modules.get(sibling.name))
        if other and not is_installed(other) and not Path(other).resolve().is_relative_to(file.parent):
            raise ImportError(
                f"its folder has a module {sibling.name}, and {other} is loaded under that name"
            )
    if str(file.parent) not in sys.path[:1]:
        sys.path.insert(0, str(file.parent))
    name = _PRIVATE + hashlib.sha256(bytes(file)).hexdigest()[:12]
    code = UserCode(file.parent)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(given)
        try:
            with code.running():
                exec(compile(file.read_bytes(), str(given), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    code.note(sys.modules[name])
    return sys.modules[name], code


def _relative_import_advice(error: BaseException, file: Path, name: str) -> str:
    """Say how to give the file as a module, if it failed for being part of a package."""
    if type(error) is not ImportError or file.suffix != ".py":
        return ""
    last = traceback.extract_tb(error.__traceback__)[-1]
    imports = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ImportFrom))
    level = max((node.level for node in imports if node.lineno == last.lineno), default=0)
    if last.filename != str(file) or not 0 < level < len(file.parents):
        return ""
    root = next(folder for folder in file.parents[level:] if not (folder / "__init__.py").exists())
    module = ".".join(file.relative_to(root).with_suffix("").parts)
    return (
        f"line {last.lineno} has a relative import, which works only inside its package; "
        f"give it as {module}:{name}, from the folder {root}"
    )
