"""Baselines on disk: JSON with one case on each line. docs/gate.md describes the format."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bnaudit.errors import InputError, unknown
from bnaudit.outputs import OUTPUT_NAMES
from bnaudit.recipe import EXPANSION_VERSION, Recipe, Strides
from bnaudit.results import Plan
from bnaudit.results.case_errors import CRASHED, DECLINED, MEASURED, CaseErrors, CoarseError
from bnaudit.results.measurement import FAULTS, MEASURE_VERSION
from bnaudit.results.run import Environment
from bnaudit.store import write_atomically, writing

FORMAT = "bnaudit-baseline"
VERSIONS = {"version": 1, "expansion_version": EXPANSION_VERSION, "measure_version": MEASURE_VERSION}
OPTIONS = ("params", "ranges", "layouts", "shapes", "threads")  # the fields of a Plan that a gate chooses
LARGEST_CASE = 1 << 28  # elements; a slip in a hand-edited shape must not take all memory
_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)
_LONGEST_NAME = 100


class DamagedBaselineError(InputError):
    """The file holds nothing that an update would lose."""


@dataclass(frozen=True)
class Baseline:
    """One path's errors in one dtype."""

    path: str
    plan: Plan
    environment: Environment
    entries: tuple[CaseErrors, ...]


def file_name(name: str) -> str:
    """Safe on every file system, and different for different names even where case is ignored."""
    plain = re.sub(r"[^A-Za-z0-9_.\[\]-]+", "_", name).lstrip(".-")[:_LONGEST_NAME]
    if plain != name or not name or name != name.lower():
        plain += "-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return plain


def _figure_to_json(figure: CoarseError) -> object:
    ratio = int(figure.ratio) if figure.ratio < 1e6 else figure.ratio
    if figure.non_finite:
        return {"non_finite": figure.non_finite, "ratio": ratio}
    return figure.fault or ratio


def _figure_from_json(stored: Any) -> CoarseError:
    if isinstance(stored, str):
        return CoarseError(1.0, _fault(stored))
    ratio, count = (stored["ratio"], stored["non_finite"]) if isinstance(stored, dict) else (stored, 0)
    if not (1 <= ratio < math.inf and 0 <= count < math.inf):  # against NaN, nothing would ever be worse
        raise ValueError(f"{stored} is not an error figure")
    return CoarseError(float(ratio), "non_finite" if count else "", int(count))


def _fault(name: str) -> str:
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    return name


def _case_to_json(recipe: Recipe) -> dict[str, Any]:
    """The recipe's JSON, less what the header says, and with channels-last as one word."""
    stored = recipe.to_json()
    del stored["dtype"]
    return stored | ({"strides": recipe.layout} if recipe.layout == "channels_last" else {})


def _case_from_json(stored: dict[str, Any], dtype: str) -> Recipe:
    strides = stored.get("strides", {})
    spelled_out = vars(Strides.uniform(strides)) if isinstance(strides, str) else strides
    recipe = Recipe.from_json({**stored, "dtype": dtype, "strides": spelled_out})
    for key, plain in vars(Recipe()).items():
        if not isinstance(value := getattr(recipe, key), type(plain)):
            raise ValueError(f"{key} cannot be {value!r}")
    if not all(isinstance(size, int) for size in recipe.shape) or recipe.elements > LARGEST_CASE:
        raise ValueError(f"shape cannot be {recipe.shape}")
    return recipe


def _line(entry: CaseErrors) -> str:
    stored: dict[str, object] = {"case": _case_to_json(entry.recipe), "digest": entry.digest}
    if entry.state != MEASURED:
        stored["state"] = entry.state
    if entry.fault:
        stored["fault"] = entry.fault
    stored |= {name: _figure_to_json(figure) for name, figure in entry.figures.items()}
    fields = (f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in stored.items())
    return "{" + ", ".join(fields) + "}"


def _entry(stored: dict[str, Any], dtype: str) -> CaseErrors:
    rest = dict(stored)
    recipe, digest = _case_from_json(rest.pop("case"), dtype), rest.pop("digest")
    state, fault = rest.pop("state", MEASURED), rest.pop("fault", "")
    if state not in (MEASURED, DECLINED, CRASHED):
        raise unknown("state", state, (DECLINED, CRASHED))
    if not isinstance(digest, str) or (state == MEASURED and not (digest and rest)):
        raise ValueError("a measured case needs a digest and errors")
    for name in rest.keys() - OUTPUT_NAMES:
        raise unknown("output", name, OUTPUT_NAMES)
    figures = {name: _figure_from_json(figure) for name, figure in rest.items()}
    return CaseErrors(recipe, digest, state, figures, fault and _fault(fault))


def _order(entry: CaseErrors) -> tuple[object, ...]:
    recipe = entry.recipe
    return recipe.params, recipe.layout, recipe.n, recipe.shape, json.dumps(recipe.to_json())


def write_baseline(file: Path, baseline: Baseline) -> None:
    header = {
        "format": FORMAT,
        **VERSIONS,
        "path": baseline.path,
        "dtype": baseline.plan.dtypes[0],
        "options": {name: getattr(baseline.plan, name) for name in OPTIONS},
        "environment": dict(sorted(baseline.environment.items())),
    }
    fields = "".join(f'"{key}": {json.dumps(value)},\n' for key, value in header.items())
    cases = ",\n".join(_line(entry) for entry in sorted(baseline.entries, key=_order))
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file.resolve(), f'{{\n{fields}"cases": [\n{cases}\n]\n}}\n')


def read_baseline(file: Path, shown: str) -> Baseline:
    """`shown` is the file's name in messages."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {shown}: {error.strerror}") from None
    try:
        text = content.decode(json.detect_encoding(content))
        marker = _CONFLICT_MARKER.search(text)
        stored = None if marker else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedBaselineError(f"{shown} is damaged: {error if content else 'it is empty'}") from None
    if marker:
        line = text.count("\n", 0, marker.start()) + 1
        raise DamagedBaselineError(f"{shown} has merge-conflict markers, from line {line}")
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{shown} is not a bnaudit baseline; move it away")
    for key, known in VERSIONS.items():
        if isinstance(stored.get(key), int) and stored[key] > known:
            raise InputError(
                f"{shown} comes from a newer bnaudit ({key} {stored[key]}, not {known}); upgrade to read it"
            )
    try:
        return _from_json(stored)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedBaselineError(f"{shown} is damaged: {cause}") from None


def _from_json(stored: dict[str, Any]) -> Baseline:
    for key, known in VERSIONS.items():
        if stored[key] not in range(1, known + 1):
            raise ValueError(f"{key} cannot be {stored[key]!r}")
    plan = Plan.from_json({"dtypes": [stored["dtype"]], **{key: stored["options"][key] for key in OPTIONS}})
    entries = tuple(_entry(case, stored["dtype"]) for case in stored["cases"])
    if len({entry.recipe for entry in entries}) < len(entries):
        raise ValueError("it holds a case twice")
    environment = {str(key): str(value) for key, value in stored["environment"].items()}
    return Baseline(str(stored["path"]), plan, environment, entries)
