"""Measure how accurate a batch-norm kernel really is.

The names in `__all__` are the public API. They load on first use, so that importing bnaudit costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bnaudit.system.version import __version__ as __version__

if TYPE_CHECKING:
    from bnaudit import strategies
    from bnaudit.api import sweep
    from bnaudit.casting.keeping import keep_batchnorm_fp32, keep_fp32
    from bnaudit.dumps.judging import check
    from bnaudit.gate.assertion import assert_accurate
    from bnaudit.gate.matching import assert_matches
    from bnaudit.model.audit import audit_model
    from bnaudit.paths.user.declaration import kernel
    from bnaudit.stored import load
    from bnaudit.watching.watch import watch

__all__ = [
    "assert_accurate",
    "assert_matches",
    "audit_model",
    "check",
    "keep_batchnorm_fp32",
    "keep_fp32",
    "kernel",
    "load",
    "strategies",
    "sweep",
    "watch",
]

_HOMES = {
    "assert_accurate": "bnaudit.gate.assertion",
    "assert_matches": "bnaudit.gate.matching",
    "audit_model": "bnaudit.model.audit",
    "check": "bnaudit.dumps.judging",
    "keep_batchnorm_fp32": "bnaudit.casting.keeping",
    "keep_fp32": "bnaudit.casting.keeping",
    "kernel": "bnaudit.paths.user.declaration",
    "load": "bnaudit.stored",
    "sweep": "bnaudit.api",
    "watch": "bnaudit.watching.watch",
}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return import_module("bnaudit.strategies")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'bnaudit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
