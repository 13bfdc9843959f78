"""The command that runs one case again."""

import json
import shlex

from bnaudit.cases.recipe import Recipe
from bnaudit.results.plan import PathInfo


def selector_for(path: PathInfo) -> str:
    """The arguments that name the path to a command; empty for a closure."""
    if not path.is_kernel:
        return f"--path {shlex.quote(path.name)}"
    return f"--kernel {shlex.quote(path.source)}" if path.source else ""


def replay_command(selector: str, recipe: Recipe, threads: int) -> str:
    case = shlex.quote(json.dumps(recipe.to_json(), separators=(",", ":")))
    return f"bnaudit replay --case {case} {selector}{f' --threads {threads}' if threads != 1 else ''}"
