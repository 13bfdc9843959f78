"""Baselines on disk: JSON with one case on each line, and ratios rounded up to three digits.

The header has the versions of the format, the inputs and the measure. A newer file is never overwritten.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from bnaudit.cases.recipe import EXPANSION_VERSION, Recipe, Strides
from bnaudit.errors import unknown
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.norms.outputs import OUTPUTS, is_of_a_reference
from bnaudit.results import Plan
from bnaudit.results.case_errors import MEASURED, CaseErrors, CoarseError
from bnaudit.results.measurement import FAULTS, MEASURE_VERSION
from bnaudit.results.plan import Environment
from bnaudit.store.files import write_atomically
from bnaudit.store.versioned import StoredFormat
from bnaudit.system.records import Record

FORMAT = StoredFormat(
    "bnaudit-baseline",
    "baseline",
    {"version": 2, "expansion_version": EXPANSION_VERSION, "measure_version": MEASURE_VERSION},
)
OPTIONS = ("params", "ranges", "layouts", "shapes", "threads")  # the fields of a Plan that a gate chooses
LARGEST_CASE = 1 << 28  # elements; a slip in a hand-edited shape must not take all memory
_LONGEST_NAME = 100


_Ratio = Annotated[float, Meta(ge=1)]


class _NonFinite(Record, frozen=True):
    non_finite: Annotated[int, Meta(ge=0)]
    ratio: _Ratio


class _StoredBaseline(Record, frozen=True):
    path: str
    dtype: str
    options: dict[str, Any]
    environment: Environment
    cases: list[dict[str, Any]]
    op: str = BATCH_NORM
    groups: int = 0


class _StoredCase(Record, frozen=True):
    """A line, less its outputs."""

    case: dict[str, Any]
    digest: str
    state: Literal["measured", "declined", "crashed"] = "measured"
    fault: str = ""


@dataclass(frozen=True)
class Baseline:
    """One path's errors in one dtype."""

    path: str
    plan: Plan
    environment: Environment
    entries: tuple[CaseErrors, ...]


def file_name(name: str) -> str:
    """A name that is safe on every file system, and stays distinct even where case is ignored."""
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
    if not isinstance(stored, dict):
        return CoarseError(msgspec.convert(stored, _Ratio))
    counted = msgspec.convert(stored, _NonFinite)
    return CoarseError(counted.ratio, "non_finite" if counted.non_finite else "", counted.non_finite)


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Say where in the file a ValueError lies."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {place}: {error}") from None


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
    spelled_out = Strides.uniform(strides).fields() if isinstance(strides, str) else strides
    recipe = msgspec.convert({**stored, "dtype": dtype, "strides": spelled_out}, Recipe)
    if recipe.elements > LARGEST_CASE:
        raise ValueError(f"shape cannot be {recipe.shape}")
    return recipe


def _line(entry: CaseErrors) -> str:
    stored: dict[str, object] = {"case": _case_to_json(entry.recipe), "digest": entry.digest}
    if entry.state != MEASURED:
        stored["state"] = entry.state
    if entry.fault:
        stored["fault"] = entry.fault
    stored |= {name: _figure_to_json(figure) for name, figure in entry.figures.items()}
    fields = (
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in stored.items()
    )
    return "{" + ", ".join(fields) + "}"


def _entry(stored: dict[str, Any], dtype: str, index: int) -> CaseErrors:
    with _at(f"cases[{index}]"):
        outputs = [key for key in stored if key in OUTPUTS or is_of_a_reference(key)]
        line = msgspec.convert({key: stored[key] for key in stored if key not in outputs}, _StoredCase)
        figures = {name: _figure_from_json(stored[name]) for name in outputs}
        if line.state == MEASURED and not (line.digest and figures):
            raise ValueError("a measured case needs a digest and errors")
        recipe = _case_from_json(line.case, dtype)
        return CaseErrors(recipe, line.digest, line.state, figures, line.fault and _fault(line.fault))


def _order(entry: CaseErrors) -> tuple[object, ...]:
    recipe = entry.recipe
    return recipe.params, recipe.layout, recipe.n, recipe.shape, json.dumps(recipe.to_json())


def write_baseline(file: Path, baseline: Baseline) -> None:
    header = {
        **FORMAT.header(),
        "path": baseline.path,
        "op": baseline.plan.op,
        "groups": baseline.plan.groups,
        "dtype": baseline.plan.dtypes[0],
        "options": {name: getattr(baseline.plan, name) for name in OPTIONS},
        "environment": dict(sorted(baseline.environment.items())),
    }
    fields = "".join(f'"{key}": {json.dumps(value)},\n' for key, value in header.items())
    cases = ",\n".join(_line(entry) for entry in sorted(baseline.entries, key=_order))
    write_atomically(file.resolve(), f'{{\n{fields}"cases": [\n{cases}\n]\n}}\n')


def read_baseline(file: Path, shown: str) -> Baseline:
    """Read a baseline, which messages call `shown`."""
    stored = FORMAT.read(file, _StoredBaseline, shown)
    with FORMAT.blaming(shown):
        if stored.options.keys() != set(OPTIONS):
            raise ValueError(f"its options must be {', '.join(OPTIONS)}")
        chosen = {"dtypes": [stored.dtype], "op": stored.op, "groups": stored.groups, **stored.options}
        with _at("options"):
            plan = msgspec.convert(chosen, Plan)
        entries = tuple(_entry(case, stored.dtype, i) for i, case in enumerate(stored.cases))
        if any(entry.recipe.op != plan.op for entry in entries):
            raise ValueError(f"it holds a case that is not of {plan.op}")
        if len({entry.recipe for entry in entries}) < len(entries):
            raise ValueError("it holds a case twice")
    return Baseline(stored.path, plan, stored.environment, entries)
