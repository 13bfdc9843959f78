"""Keys that have one of our names and belong to something else, as `conv.weight` and `grad_scale` do."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from bnaudit.cases.case import VECTORS
from bnaudit.dumps.names import FULL_SIZE_KEYS
from bnaudit.norms.tensor_names import SETTINGS, recognise

Keys = Mapping[str, list[str]]  # by our name
_OF_A_NORM = re.compile(r"(?i)norm|(?<![a-z])[bgil]n(?![a-z])")


def _prefix(key: str) -> str:
    """What stands before the part that names it: `conv` in conv.weight.grad."""
    parts = re.split(r"[./\\]", key)
    tails = (start for start in range(len(parts)) if recognise("_".join(parts[start:])))
    return ".".join(parts[: next(tails, 0)])


def _is_at_home(key: str, found: Keys) -> bool:
    prefix = _prefix(key)
    return prefix in ("", *map(_prefix, (*found["x"], *found["y"]))) or bool(_OF_A_NORM.search(prefix))


def _lengths(shape: tuple[int, ...]) -> set[int]:
    """Those that a weight could have."""
    return {*shape, *(math.prod(shape[axis:]) for axis in range(len(shape)))}


def without_foreign(found: Keys, values: Mapping[str, Any], chosen: Collection[str]) -> dict[str, list[str]]:
    """Less the keys that cannot be this call's. Those of the names that are `chosen` stay."""
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in values.items()}
    lengths = _lengths(shapes[found["x"][0]])  # none where x is a hook's tuple
    other_layers = {
        _prefix(key)
        for name in found.keys() & VECTORS
        for key in found[name]
        if lengths and shapes[key] and math.prod(shapes[key]) not in lengths and not _is_at_home(key, found)
    }

    def belongs(name: str, key: str) -> bool:
        is_vector = name not in (*FULL_SIZE_KEYS, *SETTINGS)
        if is_vector and key != name and _is_one_number(values.get(key), lengths):
            return False
        return _prefix(key) not in other_layers

    kept = {}
    for name, keys in found.items():
        own = keys if name in chosen else [key for key in keys if belongs(name, key)]
        at_home = [key for key in own if _is_at_home(key, found)]
        kept[name] = at_home if at_home and name in (*VECTORS, *SETTINGS) else own
    return {name: keys for name, keys in kept.items() if keys}


def _is_one_number(value: object, lengths: set[int]) -> bool:
    shape = getattr(value, "shape", None)
    if shape is None:
        return isinstance(value, int | float)
    return not shape or (math.prod(shape) == 1 and 1 not in lengths)


def doubtful_settings(found: Keys, chosen: Collection[str]) -> list[str]:
    """The settings from a part of the file that may describe something else, such as an optimiser."""
    read = [name for name in SETTINGS if name in found and name not in chosen]
    return [name for name in read if not _is_at_home(found[name][0], found)]
