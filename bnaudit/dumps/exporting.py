"""A preset's inputs as files, for a program that bnaudit cannot call."""

import json
import shutil
from pathlib import Path

import numpy as np

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import EXPANSION_VERSION, Recipe
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array, bits
from bnaudit.floats.formats import BF16
from bnaudit.inputs import call_options, further_calls, huge_cases
from bnaudit.inputs.expansion import digest, expand_values, with_residual
from bnaudit.inputs.grid import grid
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.results import Plan
from bnaudit.store.files import FileKind, FolderKind, nearest_existing, write_atomically, writing
from bnaudit.store.tensor_files import SUFFIXES
from bnaudit.store.versioned import StoredFormat
from bnaudit.system.progress import Progress
from bnaudit.system.records import Record
from bnaudit.system.version import __version__

MANIFEST = "export.json"
_OF_CALLS = ("calls", call_options.SERIES, further_calls.SERIES, huge_cases.SERIES)
FORMAT = StoredFormat(
    "bnaudit-export",
    "export",
    {"version": 2, "expansion_version": EXPANSION_VERSION},
    fix="undo any edit, or export again to another folder and give that as --inputs",
)
_FOLDER = FolderKind(FileKind("an export", f'"{FORMAT.name}"'), MANIFEST, ("*",))


class Exported(Record, frozen=True):
    folder: str
    series: str
    recipe: Recipe
    digest: str


class Manifest(Record, frozen=True):
    plan: Plan
    fused: bool
    cases: tuple[Exported, ...]

    def __post_init__(self) -> None:
        if not self.cases or not all(case.folder.isascii() and case.folder.isdigit() for case in self.cases):
            raise ValueError("its cases must be in numbered folders")
        for recipe in (case.recipe for case in self.cases):
            if (
                recipe.op != self.plan.op
                or recipe.dtype not in self.plan.dtypes
                or recipe.params not in self.plan.params_for(recipe.dtype)
            ):
                raise ValueError("its cases are not those of its plan")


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
    if recipe.op != BATCH_NORM:
        scalars = {
            name: v for name, v in scalars.items() if name != "channel_axis" or OPS[recipe.op].has_channels
        }
        scalars |= {
            "op": np.bytes_(recipe.op),
            **({"num_groups": np.int32(recipe.groups)} if recipe.groups else {}),
        }
    folder.mkdir()
    for name, array in (as_written(case, recipe) | scalars).items():
        dense = np.asarray(array, order="C")
        np.save(folder / f"{name}.npy", bits(dense) if dense.dtype.name == BF16.long_name else dense)


def _make_room(out: Path, needed: int, overwrite: bool) -> None:
    earlier = (
        [case.folder for case in read_manifest(out).cases] if _FOLDER.check(out, overwrite=overwrite) else []
    )
    if needed > (free := shutil.disk_usage(nearest_existing(out)).free):
        raise InputError(f"the export needs {needed >> 20:,} MiB, and {out} has room for {free >> 20:,}")
    out.mkdir(parents=True, exist_ok=True)
    (out / MANIFEST).unlink(missing_ok=True)
    for name in earlier:  # with their answers, which would otherwise pass for answers to the new cases
        if (out / name).is_dir():
            shutil.rmtree(out / name)
        for suffix in SUFFIXES:
            (out / f"{name}{suffix}").unlink(missing_ok=True)


def export(plan: Plan, fused: bool, out: Path, overwrite: bool, progress: Progress) -> Manifest:
    # A file has no storage offset or thread count, and the program chooses its own calls and outputs.
    points = (point for point in grid(plan) if point.series not in _OF_CALLS)
    planned = list(dict.fromkeys((p.series, recipe.called_plainly()) for p in points for recipe in p.recipes))
    if not planned:
        raise InputError("these options leave no case to export")
    needed = sum(recipe.elements * recipe.format.itemsize * (2 + 2 * fused) for _, recipe in planned)
    cases = []
    with writing(out):
        _make_room(out, needed, overwrite)
        try:
            for number, (series, recipe) in enumerate(progress.track("export", planned, len(planned))):
                case = values_of(recipe, fused)
                cases.append(Exported(f"{number + 1:05}", series, recipe, digest(case)))
                _write_case(out / cases[-1].folder, case, recipe)
            stored = {**FORMAT.header(), "written_by": __version__, "plan": plan.fields(), "fused": fused}
            stored["cases"] = [case.fields() | {"recipe": case.recipe.to_json()} for case in cases]
            write_atomically(out / MANIFEST, json.dumps(stored, indent=1) + "\n")
        except BaseException:  # half an export is of no use, and would be in the way of the next
            for exported in cases:
                shutil.rmtree(out / exported.folder, ignore_errors=True)
            raise
    return Manifest(plan, fused, tuple(cases))


def read_manifest(folder: Path) -> Manifest:
    return FORMAT.read(folder / MANIFEST, Manifest)
