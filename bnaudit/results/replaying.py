"""A kernel's source as one text, and the command that runs one case of it again."""

import json
import re
import shlex
from collections.abc import Mapping
from urllib.parse import quote, unquote

from bnaudit.cases.recipe import Recipe
from bnaudit.results.plan import PathInfo

_PART = re.compile("@(reference|example)=([^@]*)")


def with_parts(source: str, parts: Mapping[str, str]) -> str:
    """The source of a kernel, with those of its reference and its example."""
    return source + "".join(f"@{role}={quote(own, safe='')}" for role, own in parts.items())


def taken_from(source: str) -> tuple[str, dict[str, str]]:
    """What `with_parts` was given."""
    return _PART.sub("", source), {role: unquote(own) for role, own in _PART.findall(source)}


def selector_for(path: PathInfo) -> str:
    """The arguments that name the path to a command; empty for a closure."""
    if not path.is_kernel:
        return f"--path {shlex.quote(path.name)}"
    kernel, parts = taken_from(path.source)
    return " ".join(
        f"--{role} {shlex.quote(own)}" for role, own in {"kernel": kernel, **parts}.items() if own
    )


def replay_command(selector: str, recipe: Recipe, threads: int) -> str:
    case = shlex.quote(json.dumps(recipe.to_json(), separators=(",", ":")))
    return f"bnaudit replay --case {case} {selector}{f' --threads {threads}' if threads != 1 else ''}"
