"""Runs on disk: `run.json` and `measurements.jsonl`. docs/formats.md describes both."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

import msgspec

from bnaudit.cases.recipe import COUNTED_RANGES, EXPANSION_VERSION, RANGES
from bnaudit.errors import InputError, unknown
from bnaudit.norms.outputs import OUTPUTS, is_of_a_reference
from bnaudit.results import (
    Finding,
    Measurement,
    PathInfo,
    Plan,
    RootCause,
    RunData,
    SafeLimits,
    SpotCheck,
    Target,
)
from bnaudit.results.measurement import FAULTS, MEASURE_VERSION
from bnaudit.results.plan import Environment
from bnaudit.results.severity import MEASURED_VERDICTS
from bnaudit.results.strictness import Strictness
from bnaudit.store.files import REPORT, FileKind, FolderKind, write_atomically, writing
from bnaudit.store.versioned import StoredFormat, parse_json
from bnaudit.system.records import Record
from bnaudit.system.version import __version__

FORMAT = StoredFormat(
    "bnaudit-run",
    "run",
    {"version": 3, "expansion_version": EXPANSION_VERSION, "measure_version": MEASURE_VERSION},
    fix="restore it from a copy, or sweep again",
)
HEADER, MEASUREMENTS, SCRIPTS = "run.json", "measurements.jsonl", "repro"
_COMPRESSED, _LOCK = f"{MEASUREMENTS}.gz", ".bnaudit.lock"
_GZIP_LEVEL = 3  # higher ones take twice as long, to save a tenth
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
RUN_FOLDER = FolderKind(
    FileKind("a run", f'"{FORMAT.name}"'), HEADER, (MEASUREMENTS, _COMPRESSED, REPORT, SCRIPTS)
)


class _Header(Record, frozen=True):
    """The fields of run.json. They are those of RunData, with a count in place of the measurements."""

    environments: dict[str, Environment]
    searched: int
    complete: bool
    command: str
    created: str
    seconds: float
    shard: tuple[int, int] | None
    remarks: tuple[str, ...]
    targets: tuple[Target, ...]
    measurements: int | None
    plan: Plan
    paths: tuple[PathInfo, ...]
    findings: tuple[Finding, ...]
    limits: tuple[SafeLimits, ...]
    spot_check: SpotCheck
    strictness: Strictness | None = None
    root_causes: tuple[RootCause, ...] = ()
    timings_count: bool = False  # version 1 has none of these three

    def __post_init__(self) -> None:
        planned = {target for path in self.paths for target in self.plan.targets(path)}
        concluded = (finding.target for finding in self.findings), (limits.target for limits in self.limits)
        for target in (set(self.targets) - planned) | (set().union(*concluded) - set(self.targets)):
            raise ValueError(f"{target} is not part of this run")
        for finding in self.findings:
            _check_names(finding.worst)
            _check_names(finding.smallest)
            if finding.smallest.path != finding.path:
                raise ValueError(f"the example of {finding.id} is not of {finding.path}")
            if not finding.ranges or not set(finding.ranges) <= set(RANGES):
                raise ValueError(f"the ranges of {finding.id} cannot be {list(finding.ranges)}")
        for root in self.root_causes:
            own = {finding.id for finding in self.findings if finding.path in root.paths}
            if not root.findings or not set(root.findings) <= own:
                raise ValueError(f"the findings of {root.id} cannot be {list(root.findings)}")


def _check_names(measurement: Measurement) -> None:
    if measurement.verdict not in MEASURED_VERDICTS and measurement.verdict != "unsupported":
        raise unknown("verdict", measurement.verdict, (*MEASURED_VERDICTS, "unsupported"))
    if measurement.fault and measurement.fault not in FAULTS:
        raise unknown("fault", measurement.fault, FAULTS)
    if not measurement.outputs and measurement.verdict in ("sound", "lossy"):
        raise ValueError(f"a {measurement.verdict} case has no outputs")
    for name, error in measurement.outputs.items():
        if name not in OUTPUTS and not is_of_a_reference(name):
            raise unknown("output", name, OUTPUTS)
        if error.verdict not in MEASURED_VERDICTS:
            raise unknown("verdict", error.verdict, MEASURED_VERDICTS)
        if error.fault and error.fault not in FAULTS:
            raise unknown("fault", error.fault, FAULTS)


def _lines(measurements: Iterable[Measurement]) -> bytes:
    return "".join(_ENCODER.encode(m.to_json()) + "\n" for m in measurements).encode()


def _header(run: RunData) -> str:
    fields = {name: getattr(run, name) for name in _Header.__struct_fields__}
    fields["measurements"] = len(run.measurements) if run.complete else None
    stored = {**FORMAT.header(), "written_by": __version__, **msgspec.to_builtins(fields)}
    return json.dumps(stored, indent=1, allow_nan=False) + "\n"


class RunFolder:
    """The right to write a run. Only one process has it for a folder at a time."""

    def __init__(self, folder: Path, *, overwrite: bool = False, resume: bool = False) -> None:
        from filelock import FileLock, Timeout

        self.path, self._is_new = folder, not folder.exists()
        self._stream: IO[bytes] | None = None
        RUN_FOLDER.check(folder, overwrite=True)  # before a lock is put in a folder that is not ours
        self._lock = FileLock(folder / _LOCK, timeout=0)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"another bnaudit is writing to {folder}; choose another --out") from None
        try:
            self.holds_a_run = RUN_FOLDER.check(
                folder, overwrite=overwrite or resume, option="--overwrite or --resume"
            )
        except InputError:
            self.close()
            raise

    def begin(self, run: RunData) -> None:
        """Replace whatever run is here with this unfinished one."""
        with writing(self.path):
            self._remove_scripts()
            if not run.measurements:  # first, or a crash could leave them under the new run's name
                for name in (MEASUREMENTS, _COMPRESSED):
                    (self.path / name).unlink(missing_ok=True)
            self.describe(run)
            write_atomically(self.path / MEASUREMENTS, _lines(run.measurements))
            for name in (REPORT, _COMPRESSED):
                (self.path / name).unlink(missing_ok=True)
            self._stream = (self.path / MEASUREMENTS).open("ab", buffering=0)

    def _remove_scripts(self) -> None:
        """Remove those of the earlier run, and none of the user's. If its header is damaged they stay."""
        with suppress(InputError):
            header = FORMAT.read(self.path / HEADER, _Header)
            for root in header.root_causes:
                (self.path / SCRIPTS / Path(root.bug_report).name).unlink(missing_ok=True)
            for finding in header.findings:
                for suffix in (".py", ".npz") if finding.repro else ():
                    (self.path / SCRIPTS / (Path(finding.repro).stem + suffix)).unlink(missing_ok=True)

    def describe(self, run: RunData) -> None:
        write_atomically(self.path / HEADER, _header(replace(run, complete=False)))

    def append(self, measurements: Sequence[Measurement]) -> None:
        assert self._stream, "begin() comes first"
        rest = _lines(measurements)
        with writing(self.path / MEASUREMENTS):
            while rest:
                rest = rest[self._stream.write(rest) :]

    def finish(self, run: RunData) -> None:
        """Write the scripts and what goes with them, compress the measurements, and then write the header."""
        from bnaudit.conclusion.bug_report import bug_report  # only here, since it loads every path

        assert self._stream, "begin() comes first"
        scripts = {finding.repro: finding.script.encode() for finding in run.findings if finding.repro}
        scripts |= {root.bug_report: bug_report(run, root).encode() for root in run.root_causes}
        with writing(self.path):
            for name, content in (scripts | run.attachments).items():
                write_atomically(self.path / SCRIPTS / Path(name).name, content)
            os.fsync(self._stream.fileno())
            if run.complete:
                plain = self.path / MEASUREMENTS
                write_atomically(
                    self.path / _COMPRESSED, gzip.compress(plain.read_bytes(), _GZIP_LEVEL, mtime=0)
                )
                plain.unlink()
        write_atomically(self.path / HEADER, _header(run))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        with suppress(OSError):
            (self.path / _LOCK).unlink()
            if self._is_new:
                self.path.rmdir()  # succeeds only if nothing was written
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def write_run(folder: Path, run: RunData, *, overwrite: bool = False) -> None:
    with RunFolder(folder, overwrite=overwrite) as target:
        target.begin(replace(run, measurements=()))
        target.append(run.measurements)
        target.finish(run)


def run_folder(given: str | os.PathLike[str]) -> Path:
    """The folder of a run, given it or one of its files."""
    place = Path(given).expanduser()
    return place.parent if place.name in (HEADER, *RUN_FOLDER.others) and place.is_file() else place


def read_run(given: str | os.PathLike[str]) -> RunData:
    folder = run_folder(given)
    if not (folder / HEADER).is_file():
        raise InputError(
            f"{folder} is not a run: {f'it has no {HEADER}' if folder.exists() else 'no such folder'}"
        )
    header = FORMAT.read(folder / HEADER, _Header)
    measurements = tuple(_read_measurements(folder, header))
    if header.complete and len(measurements) != header.measurements:
        raise FORMAT.damage(
            folder, f"it has {len(measurements)} measurements, and should have {header.measurements}"
        )
    run = RunData(
        **{**header.fields(), "measurements": measurements}, attachments=_attachments(folder, header)
    )
    return run if run.timings_count else replace(run, timings_count=_fails_only_when_timed(run))


def _fails_only_when_timed(run: RunData) -> bool:
    """Whether a version 1 run calls a path sound that failed in its timing stage."""
    failing = {m.target for m in run.measurements if m.stage == "timing" and m.exceeds()}
    others = (m for m in run.measurements if m.stage != "timing" and m.recipe.range in COUNTED_RANGES)
    return bool(failing - {m.target for m in others if m.exceeds()})


def _read_measurements(folder: Path, header: _Header) -> Iterator[Measurement]:
    file = folder / MEASUREMENTS if (folder / MEASUREMENTS).exists() else folder / _COMPRESSED
    if not file.exists():
        if header.complete:
            raise FORMAT.damage(folder, f"it has no {_COMPRESSED}")
        return
    targets = set(header.targets)
    try:
        with gzip.open(file) if file.name == _COMPRESSED else file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    if line.strip():
                        yield _measurement(line, targets)
                except ValueError as error:
                    if header.complete or line.endswith(b"\n"):  # an interrupted write leaves half a line
                        raise FORMAT.damage(file, error, number) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def _measurement(line: bytes, targets: set[Target]) -> Measurement:
    measurement = msgspec.convert(parse_json(line), Measurement)
    _check_names(measurement)
    if measurement.target not in targets:
        raise ValueError(f"{measurement.target} is not part of this run")
    return measurement


def _attachments(folder: Path, header: _Header) -> dict[str, bytes]:
    """The files that the scripts read. A page will hold them, so a link to another file is not followed."""
    files = {f.data_file: folder / SCRIPTS / Path(f.data_file).name for f in header.findings if f.repro}
    return {
        name: file.read_bytes() for name, file in files.items() if file.is_file() and not file.is_symlink()
    }
