"""Every known way to compute batch norm. To add one, put a module in `builtin`."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pkgutil import iter_modules
from typing import NoReturn

from bnaudit.cases.case import Case
from bnaudit.errors import InputError, unknown
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.paths import builtin
from bnaudit.paths.base import FATAL_IN_TORCH, KernelPath
from bnaudit.paths.builtin.torch_cpu import TORCH_CPU
from bnaudit.paths.user import load_kernel, path_of


@cache
def built_in() -> dict[str, KernelPath]:
    modules = [
        import_module(f"{builtin.__name__}.{module.name}") for module in iter_modules(builtin.__path__)
    ]
    declared = [path for module in modules for path in module.PATHS]
    ordered = sorted(declared, key=lambda path: (path.on_request, path.device != "cpu"))
    return {path.name: path for path in ordered}


@cache
def registered() -> dict[str, KernelPath]:
    """The built-in paths, and those of installed packages."""
    paths = dict(built_in())
    for entry in entry_points(group="bnaudit.paths"):
        if entry.name in paths:
            raise InputError(f"two paths are named {entry.name}; one comes from {entry.value}")
        paths[entry.name] = _from_entry_point(entry)
    return paths


def _from_entry_point(entry: EntryPoint) -> KernelPath:
    try:
        path = path_of(entry.load(), f"{entry.module}:{entry.attr}")
    except Exception as error:  # someone else's broken package must not stop the audit of the rest
        reason = f"{entry.value} failed to load: {type(error).__name__}: {error}"

        def refuse(case: Case) -> NoReturn:
            raise NotImplementedError(reason)

        return KernelPath(entry.name, refuse, why_unavailable=lambda dtype: reason)
    return replace(path, name=entry.name, summary=f"from {entry.module}", source="")


def guarded(path: KernelPath, op: str) -> KernelPath:
    """Isolated, if PyTorch's own kernel for this op may take its process down."""
    return replace(path, isolated=True) if path.backend == TORCH_CPU and op in FATAL_IN_TORCH else path


def matching(patterns: Sequence[str], op: str = BATCH_NORM) -> list[KernelPath]:
    """The registered paths that the globs name. With no glob, those that a bare sweep runs."""
    op = op or BATCH_NORM
    paths = {n: guarded(path, op) for n, path in registered().items() if path.op == op or path.in_other_op}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in paths):
            raise unknown("path" if op == BATCH_NORM else f"{op} path", pattern, paths)
    if not patterns:
        return [path for path in paths.values() if not path.on_request]
    return [path for name, path in paths.items() if any(fnmatchcase(name, pattern) for pattern in patterns)]


def resolve(source: str | KernelPath) -> KernelPath:
    """A path from its registered name, or from a kernel's FILE.py:NAME or MODULE:NAME."""
    if isinstance(source, KernelPath):
        return source
    if ":" in source:
        return load_kernel(source)
    if source not in registered():
        raise unknown("path", source, registered())
    return registered()[source]
