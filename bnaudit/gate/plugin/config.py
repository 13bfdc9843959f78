"""The [tool.bnaudit] table of a project's pyproject.toml."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bnaudit.errors import InputError, unknown
from bnaudit.gate.options import plan_for
from bnaudit.results import Plan
from bnaudit.results.regression import Rule

# The table's keys, and the keywords of bn_audit that they stand for.
_PLAN_KEYS = {
    "op": "op",
    "groups": "groups",
    "dtypes": "dtype",
    "params": "params",
    "ranges": "range",
    "layouts": "layout",
    "shapes": "shape",
    "threads": "threads",
}
_KEYS = ("paths", "kernels", *_PLAN_KEYS, "outputs", "factor", "noise", "require_all", "baselines")
DEFAULT_PATHS = ("torch.cpu.*",)
FOLDER = "bnaudit_baselines"


@dataclass(frozen=True)
class GateConfig:
    file: Path  # it need not exist
    paths: tuple[str, ...]
    kernels: tuple[str, ...]
    plan: Plan
    rule: Rule
    baselines: str


@contextmanager
def config_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"[tool.bnaudit] in {file}: {error}") from None


def read_config(root: Path) -> GateConfig:
    """Read the nearest pyproject.toml at or above `root`."""
    files = (folder / "pyproject.toml" for folder in (root, *root.parents))
    file = next((file for file in files if file.is_file()), root / "pyproject.toml")
    try:
        project = tomllib.loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None
    table = project.get("tool", {}).get("bnaudit", {})
    with config_errors(file):
        if not isinstance(table, dict):
            raise InputError("it must be one table")
        for key in table.keys() - _KEYS:
            raise unknown("key", key, _KEYS)
        if not isinstance(baselines := table.get("baselines", FOLDER), str):
            raise InputError(f"baselines must be a folder's name, not {baselines!r}")
        return GateConfig(
            file,
            _names(table, "paths") if table.keys() & {"paths", "kernels"} else DEFAULT_PATHS,
            _names(table, "kernels"),
            plan_for(**{keyword: table[key] for key, keyword in _PLAN_KEYS.items() if key in table}),
            Rule.chosen(
                table.get("factor"), table.get("noise"), table.get("outputs"), table.get("require_all", False)
            ),
            baselines,
        )


def _names(table: dict[str, Any], key: str) -> tuple[str, ...]:
    given = table.get(key, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{key} must be a list of names, not {given!r}")
    return tuple(names)
