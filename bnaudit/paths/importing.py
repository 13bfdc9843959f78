"""Importing a user's code as `python FILE` would, apart from other users' files, and noting what it loads."""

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

# A sibling never replaces these, which run the audit. torch is never the user's own code, even as a kernel.
_NEVER_OWN = {"torch", "numpy", "bnaudit", "bnaudit_reference", "__main__", *sys.stdlib_module_names}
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
    """A module's file, or a namespace package's folder. It avoids attribute hooks, which may import more."""
    members = getattr(module, "__dict__", {})
    return str(members.get("__file__") or next(iter(members.get("__path__") or ()), ""))


_last_listed: list[str] = []


def _is_current(names: list[str]) -> bool:
    """Imports add to the end of sys.modules, so its length and its last name show any."""
    return len(names) == len(sys.modules) and names[-1] == next(reversed(sys.modules))


def _loaded_modules() -> list[str]:
    """Listing torch's thousands of modules would take a tenth of a small call."""
    global _last_listed
    if not _is_current(_last_listed):
        _last_listed = list(sys.modules)
    return _last_listed


class UserCode:
    """The modules that make up a user's kernel or model.

    With a `folder`, that comes first in sys.path while the code runs, and what is imported from there is in
    sys.modules only then. Two folders can thus each have an `impl`, whatever else is installed.
    """

    def __init__(self, folder: Path | None = None, package: str = "", main: str = "") -> None:
        self.digests: dict[str, str] = {}  # by file, of every module of the user's that has been loaded
        self._package = package if package not in _NEVER_OWN else ""  # own code, even where it is installed
        self._folder = folder
        self._entries = (
            [str(folder)] if folder else []
        )  # of sys.path: the folder, and those that the code adds
        siblings = {module.name for module in pkgutil.iter_modules(self._entries)}
        self._siblings = siblings - _NEVER_OWN - {main}  # a file called triton.py still gets the real Triton
        self._passed_over = siblings - self._siblings
        self._private: dict[str, ModuleType] = {}

    def owns(self, file: str, module: str) -> bool:
        """Whether this module is the user's, and not a library that their code calls."""
        is_beside = self._folder is not None and Path(file).parent == self._folder
        return _top_level(module) == self._package or is_beside or not is_installed(file)

    def is_stale(self) -> bool:
        return any(file_digest(file) != digest for file, digest in self.digests.items())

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
        """Let the user's code run, and import whatever it likes."""
        path_before, hidden = list(sys.path), self._hide_namesakes()
        sys.path[:0] = self._entries
        # What a sibling must not replace is found where it usually is, before the folder is searched.
        finder = _UsualPlace(self._passed_over, path_before)
        sys.meta_path.insert(0, finder)
        sys.modules.update(self._private)
        before = _loaded_modules()
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            new = set() if _is_current(before) else sys.modules.keys() - before
            self._take_new_modules(new, path_before)
            if self._folder:
                self._entries += [
                    e for e in dict.fromkeys(sys.path) if e not in (*path_before, *self._entries)
                ]
                sys.path[:] = path_before
            sys.modules.update(hidden)

    def _hide_namesakes(self) -> dict[str, ModuleType]:
        """Take out of sys.modules whatever has the name of a sibling, and came from elsewhere."""
        names = {
            name
            for name in self._siblings | set(map(_top_level, self._private))
            if name in sys.modules and (name in self._private or not self._is_sibling(name))
        }
        return {n: sys.modules.pop(n) for n in list(sys.modules) if _top_level(n) in names} if names else {}

    def _is_sibling(self, name: str) -> bool:
        assert self._folder
        file = Path(_location(sys.modules[name]))
        return file.parent in (self._folder, self._folder / name)

    def _take_new_modules(self, names: set[str], usual_path: list[str]) -> None:
        fresh = names - self._private.keys()
        for name in fresh:
            self.note(sys.modules[name])
        if self._folder and fresh:
            own = [
                Path(entry).absolute()
                for entry in sys.path
                if entry not in usual_path or entry == str(self._folder)
            ]
            roots = {top for top in map(_top_level, fresh) if _is_found_in(sys.modules.get(top), own)}
            self._private |= {name: sys.modules[name] for name in fresh if _top_level(name) in roots}
        for name in self._private:
            sys.modules.pop(name, None)


def _is_found_in(module: ModuleType | None, folders: list[Path]) -> bool:
    """Whether a top-level module lies directly in one of these folders."""
    if module is None or not (location := _location(module)):
        return False
    place = Path(location).absolute()
    return (place.parent.parent if place.stem == "__init__" else place.parent) in folders


def _module_of(value: object) -> str:
    try:
        return str(value.__module__)
    except Exception:  # a proxy object may raise anything
        return ""


class _UsualPlace:
    """An import finder for some top-level names, which looks only in the given folders."""

    def __init__(self, names: set[str], folders: list[str]) -> None:
        self._names, self._folders = names, folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        return importlib.machinery.PathFinder.find_spec(name, self._folders) if name in self._names else None


_FILES: dict[Path, tuple[ModuleType, UserCode]] = {}
_FOLDERS: dict[Path, UserCode] = {}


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


def import_source(source: str) -> tuple[Any, UserCode]:
    """The object that FILE.py:NAME or MODULE:NAME names, and the code within which it must run."""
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
    if file.parent not in _FOLDERS or _FOLDERS[file.parent].is_stale():  # it may be edited between two calls
        importlib.invalidate_caches()
        _FOLDERS[file.parent] = UserCode(file.parent, main=file.stem)
    code = _FOLDERS[file.parent]
    if file not in _FILES or _FILES[file][1] is not code:
        # A private name, since the file may be called torch.py.
        module = ModuleType(f"_bnaudit_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
        module.__file__ = str(given)
        sys.modules[module.__name__] = module
        try:
            with code.running():
                exec(compile(file.read_bytes(), str(given), "exec", dont_inherit=True), vars(module))
                code.note(module)
        except BaseException:
            del sys.modules[module.__name__], _FOLDERS[file.parent]
            raise
        _FILES[file] = module, code
    return _FILES[file]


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
