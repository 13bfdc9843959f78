"""A preset's inputs as files, for a program that bnaudit cannot call."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bnaudit import __version__, store
from bnaudit.arrays import Array
from bnaudit.case import Case
from bnaudit.errors import InputError
from bnaudit.inputs.expansion import digest, expand_values, with_residual
from bnaudit.inputs.grid import grid
from bnaudit.recipe import EXPANSION_VERSION, Recipe
from bnaudit.results import Plan

MANIFEST, FORMAT = "export.json", "bnaudit-export"
VERSIONS = {"version": 1, "expansion_version": EXPANSION_VERSION}
ProgressCallback = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Exported:
    folder: str
    series: str
    recipe: Recipe
    digest: str


@dataclass(frozen=True)
class Manifest:
    plan: Plan
    fused: bool
    cases: tuple[Exported, ...]


def values_of(recipe: Recipe, fused: bool) -> Case:
    values = expand_values(recipe)
    return with_residual(values, recipe) if fused else values


def channel_axis(recipe: Recipe) -> int:
    return len(recipe.shape) - 1 if recipe.layout == "channels_last" else 1


def as_written(case: Case, recipe: Recipe) -> dict[str, Array]:
    """The tensors with the axes that their files have."""
    axis = channel_axis(recipe)
    return {name: np.moveaxis(t, 1, axis) if t.ndim > 1 else t for name, t in case.tensors().items()}


def _write_case(folder: Path, case: Case, recipe: Recipe) -> None:
    scalars = {
        **{name: np.float64(getattr(case, name)) for name in ("eps", "momentum")},
        **{name: np.int32(getattr(case, name)) for name in ("training", "relu")},
        "channel_axis": np.int32(channel_axis(recipe)),
        "dtype": np.bytes_(recipe.dtype),
    }
    folder.mkdir()
    for name, array in (as_written(case, recipe) | scalars).items():
        np.save(folder / f"{name}.npy", np.asarray(array, order="C"))


def _make_room(out: Path, needed: int, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"cannot write to {out}: it is not a folder")
    earlier = []
    if (out / MANIFEST).exists():
        if not overwrite:
            raise InputError(f"{out} already holds an export; choose another --out, or pass --overwrite")
        earlier = [case.folder for case in read_manifest(out).cases]
    elif out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty, and is not an export; choose another --out")
    existing = next(place for place in (out.absolute(), *out.absolute().parents) if place.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise InputError(f"the export needs {needed >> 20:,} MiB, and {out} has room for {free >> 20:,}")
    out.mkdir(parents=True, exist_ok=True)
    (out / MANIFEST).unlink(missing_ok=True)
    for name in earlier:  # with their answers, which would otherwise pass for answers to the new cases
        if (out / name).is_dir():
            shutil.rmtree(out / name)
        for answer in out.glob(f"{name}.*"):
            answer.unlink()


def export(plan: Plan, fused: bool, out: Path, overwrite: bool, progress: ProgressCallback) -> Manifest:
    planned = [(point.series, recipe) for point in grid(plan) for recipe in point.recipes]
    if not planned:
        raise InputError("these options leave no case to export")
    needed = sum(recipe.elements * recipe.format.itemsize * (2 + fused) for _, recipe in planned)
    cases = []
    with store.writing(out):
        _make_room(out, needed, overwrite)
        try:
            for number, (series, recipe) in enumerate(planned):
                progress("export", number, len(planned))
                case = values_of(recipe, fused)
                cases.append(Exported(f"{number + 1:05}", series, recipe, digest(case)))
                _write_case(out / cases[-1].folder, case, recipe)
            stored = {
                "format": FORMAT,
                **VERSIONS,
                "written_by": __version__,
                "plan": asdict(plan),
                "fused": fused,
            }
            stored["cases"] = [{**vars(case), "recipe": case.recipe.to_json()} for case in cases]
            store.write_atomically(out / MANIFEST, json.dumps(stored, indent=1) + "\n")
        except BaseException:  # half an export is of no use, and would be in the way of the next
            for exported in cases:
                shutil.rmtree(out / exported.folder, ignore_errors=True)
            raise
    return Manifest(plan, fused, tuple(cases))


def _manifest_of(stored: dict[str, Any]) -> Manifest:
    cases = tuple(
        Exported(**{**case, "recipe": Recipe.from_json(case["recipe"])}) for case in stored["cases"]
    )
    plan = Plan.from_json(stored["plan"])
    if not cases or not all(case.folder.isascii() and case.folder.isdigit() for case in cases):
        raise ValueError("its cases must be in numbered folders")
    if not all(c.recipe.dtype in plan.dtypes and c.recipe.params in plan.params for c in cases):
        raise ValueError("its cases are not those of its plan")
    return Manifest(plan, bool(stored["fused"]), cases)


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError("it is not a bnaudit export")
        newer = [key for key, known in VERSIONS.items() if stored[key] > known]
        manifest = None if newer else _manifest_of(stored)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is damaged: {cause}") from None
    if manifest is None:
        raise InputError(
            f"{file} comes from a newer bnaudit ({newer[0]} {stored[newer[0]]}); upgrade to read it"
        )
    return manifest
