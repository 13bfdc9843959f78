"""A program's answers to an export, as a run like any sweep's."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import COUNTED_RANGES, RANGES
from bnaudit.diagnose.write_up.merging import Diagnosis, Example, filed
from bnaudit.dumps import exporting, names, reading
from bnaudit.dumps.exporting import Exported, Manifest
from bnaudit.dumps.judging import named_arrays
from bnaudit.dumps.names import FULL_SIZE_KEYS
from bnaudit.dumps.settings import CallSettings
from bnaudit.dumps.to_case import as_computed
from bnaudit.dumps.unused_keys import Unread, absent_outputs
from bnaudit.engine.capacity import check_fits
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.executor.environment import environment_key
from bnaudit.floats.arrays import Array, decode
from bnaudit.inputs.expansion import digest
from bnaudit.inputs.presets import PRESETS
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.measure.spot_check import spot_check
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import OUTPUT_NAMES, OUTPUTS, RUNNING_STATISTICS
from bnaudit.norms.tensor_names import SETTINGS
from bnaudit.results import (
    Finding,
    Measurement,
    OutputError,
    PathInfo,
    RunData,
    Tally,
    worst_verdict,
)
from bnaudit.results.tally import grouped
from bnaudit.store.tensor_files import SUFFIXES
from bnaudit.system.machine import usable_cores
from bnaudit.system.progress import Progress
from bnaudit.system.version import __version__

DECLINED = "unsupported.txt"
_ENVIRONMENT = {"cpu": "the program's own machine", "bnaudit": __version__}
_UNDIAGNOSED = (
    "undiagnosed",
    "The program's answers are off",
    "Give `bnaudit check` one case's folder for its worst elements. "
    "To learn the cause, wrap the program in a Python function and run `bnaudit sweep --kernel`.",
)
_NO_ANSWER = (
    "crash",
    "The program gave no answer",
    f"Run the program on that case alone. To decline a case, write the reason to {DECLINED} in its folder.",
)


def _read(place: Path, case: Case, settings: CallSettings, choices: Mapping[str, str]) -> dict[str, Array]:
    with reading.open_dump(place) as entries:
        present = {name: key for name, key in choices.items() if not key or key in entries}
        every = names.settle_statistics(names.candidates(entries, present), settings.is_training)
        found = {name: keys for name, keys in every.items() if name not in SETTINGS}
        values = reading.load(entries, (key for keys in found.values() for key in keys), place)
        found = names.with_values(found, values)
        unread = Unread.of(place, entries, every, choices)
        unread.ask_about(absent_outputs(case, found), case.x.size, case.channels)
    try:
        return named_arrays(found, values, settings)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _outputs(
    folder: Path, exported: Exported, case: Case, settings: CallSettings, choices: Mapping[str, str]
) -> dict[str, Array]:
    """What the program wrote for one case: in the case's folder, or in one file named like it."""
    places = [folder / f"{exported.folder}{suffix}" for suffix in ("", *SUFFIXES)]
    inputs, outputs = exporting.as_written(case, exported.recipe), {}
    for place in filter(Path.exists, places):
        for name, array in _read(place, case, settings, choices).items():
            if name in outputs:
                raise InputError(f"{place} holds {name}, and so does another answer to that case; remove one")
            if name in names.OUTPUT_OF_KEY:
                outputs[name] = array
            elif name in inputs and not _is_same(array, inputs[name]):
                advice = f"; the updated one goes in new_{name}" if name in RUNNING_STATISTICS else ""
                raise InputError(f"{name} in {place} is not the input that was exported{advice}")
    return outputs


def _is_same(array: Array, exported: Array) -> bool:
    if array.dtype != exported.dtype:
        array, exported = decode(array), decode(exported)
    return array.size == exported.size and np.array_equal(array.reshape(exported.shape), exported)


def _as_scored(name: str, array: Array, case: Case, exported: Exported) -> Array:
    """An answer with its channels on axis 1, and in its input's format if it was only widened from that."""
    if name in FULL_SIZE_KEYS and array.ndim == case.x.ndim:
        array = np.moveaxis(array, exporting.channel_axis(exported.recipe), 1)
    elif name not in FULL_SIZE_KEYS and (
        name in names.SAVED_KEYS or array.size == max(array.shape, default=1)
    ):
        array = array.reshape(-1)
    fmt = case.format if name in FULL_SIZE_KEYS else exported.recipe.parameter_format
    return array if name in names.SAVED_KEYS else as_computed(array, fmt)


def _has_use_for(case: Case, name: str) -> bool:
    """Whether a program could have given this output for the case."""
    output = OUTPUTS[name]
    if name == "save_mean" and not OPS[case.op].centred:
        return False
    has_input = not output.input or output.input in case.tensors()
    return has_input and (case.training or not output.statistic)


def _measure(
    folder: Path,
    exported: Exported,
    fused: bool,
    path: str,
    settings: CallSettings,
    choices: Mapping[str, str],
) -> tuple[Measurement, set[str]]:
    """The measurement, and the outputs that this case could have had but did not."""
    check_fits(exported.recipe.shape, [exported.recipe.dtype], [exported.recipe.layout])
    recipe, case = exported.recipe, exporting.values_of(exported.recipe, fused)
    if digest(case) != exported.digest:
        raise exporting.FORMAT.damage(exporting.MANIFEST, f"case {exported.folder} does not match its digest")
    blank = Measurement(
        path,
        recipe,
        "crashed",
        digest=exported.digest,
        series=exported.series,
        environment=environment_key(_ENVIRONMENT),
    )
    settings = settings.but(dtype=recipe.dtype, training=recipe.training)
    given = _outputs(folder, exported, case, settings, choices)
    if not given:
        if (note := folder / exported.folder / DECLINED).is_file():
            with note.open(encoding="utf-8-sig", errors="replace") as stream:
                reason = stream.readline(200).strip()
            return blank.but(verdict="unsupported", message=reason or "the program declined it"), set()
        if case.training and case.n == 1:
            return blank.but(verdict="unsupported", message="it refuses one value per channel"), set()
        return blank.but(message=f"case {exported.folder} has no answer"), set()
    outputs: dict[str, Array | None] = {"y": None}
    for name, array in given.items():
        if case.training or name not in names.SAVED_KEYS:
            outputs[names.OUTPUT_OF_KEY[name]] = _as_scored(name, array, case, exported)
    conventions = settings.but(
        saves_variance=settings.conventions.saves_variance or "save_var" in given
    ).conventions
    if case.running_mean is None:
        outputs = {name: array for name, array in outputs.items() if name not in RUNNING_STATISTICS}
    errors = scorer_for(case, conventions, usable_cores()).score(outputs)
    absent = {
        name for name in OUTPUT_NAMES if name not in outputs and _has_use_for(case, name) and case.n > 1
    }
    return blank.but(verdict=worst_verdict(e.verdict for e in errors.values()), outputs=errors), absent


def _with_missing(measured: Sequence[tuple[Measurement, set[str]]]) -> list[Measurement]:
    """Mark the outputs that the program left out.

    An output given for some cases is owed for all like them, or stopping early would pass.
    """
    offered: dict[object, set[str]] = defaultdict(set)
    for m, _ in measured:
        offered[m.target, m.recipe.training].update(m.outputs)
    measurements = []
    for m, absent in measured:
        missing = dict.fromkeys(
            sorted(absent & offered[m.target, m.recipe.training]), OutputError("wrong", fault="missing")
        )
        measurements.append(m.but(verdict="wrong", outputs=m.outputs | missing) if missing else m)
    return measurements


def _first_failing(m: Measurement) -> str:
    return next((name for name in OUTPUT_NAMES if name in m.outputs and m.outputs[name].exceeds()), "")


def _finding(failing: list[Measurement], output: str, manifest: Manifest) -> Finding:
    """A finding that points at its cases. No cause can be sought without running the program again."""
    counted = [m for m in failing if m.recipe.range in COUNTED_RANGES] or failing
    worst = Tally.of(counted, [output] if output else OUTPUT_NAMES).worst or counted[0]
    smallest = min(counted, key=lambda m: (m.recipe.elements, RANGES.index(m.recipe.range)))
    folders = {case.recipe: case.folder for case in manifest.cases}
    where = f"The smallest is case {folders[smallest.recipe]}, and the worst {folders[worst.recipe]}."
    cause, title, remedy = _UNDIAGNOSED if output else _NO_ANSWER
    return Finding(
        id="",
        cause=cause,
        title=title,
        evidence=f"{output} is the first output to fail. {where}"
        if output
        else f"No output was found. {where}",
        remedy=remedy,
        output=output,
        worst=worst,
        worst_output=output,
        smallest=smallest,
        ranges=tuple(name for name in RANGES if any(m.recipe.range == name for m in failing)),
        cases=len(failing),
    )


def _findings(measurements: Sequence[Measurement], manifest: Manifest) -> tuple[Finding, ...]:
    groups = grouped((m for m in measurements if m.exceeds()), lambda m: (m.target, _first_failing(m)))
    examples = (Example(_finding(group, key[1], manifest)) for key, group in groups.items())
    findings = filed([Diagnosis(None, (example,)) for example in examples]).findings
    return tuple(finding.but(repro="") for finding in findings)


def gather(
    folder: Path,
    manifest: Manifest,
    name: str,
    settings: CallSettings,
    choices: Mapping[str, str],
    progress: Progress,
) -> RunData:
    started, measured, settings = time.monotonic(), [], settings.but(op=manifest.plan.op)
    path = PathInfo(
        f"program.{name}",
        summary="answers to `bnaudit export`",
        layouts=manifest.plan.layouts,
        fused=manifest.fused,
        op=manifest.plan.op,
        conventions=settings.conventions.declared(),
    )
    for exported in progress.track("check", manifest.cases, len(manifest.cases)):
        measured.append(_measure(folder, exported, manifest.fused, path.name, settings, choices))
    measurements = _with_missing(measured)
    if not any(m.outputs for m in measurements):
        first = manifest.cases[0].folder
        raise NothingMeasuredError(
            f"{folder} holds no answers yet: write {first}/y.npy and so on for each case"
        )
    return RunData(
        manifest.plan,
        (path,),
        tuple(manifest.plan.targets(path)),
        tuple(measurements),
        environments={environment_key(_ENVIRONMENT): _ENVIRONMENT},
        findings=_findings(measurements, manifest),
        spot_check=spot_check(
            (case.recipe for case in manifest.cases),
            PRESETS[manifest.plan.preset].spot_checks,
            fused=manifest.fused,
        ),
        complete=True,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - started, 1),
    )
