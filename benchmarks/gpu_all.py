"""Do everything that needs a GPU, in under 8 minutes, and leave one archive. bnaudit need not be installed.

    python benchmarks/gpu_all.py [--out DIR]

It carries on past a step that fails or runs out of time.
Exit status: 0 every step passed; 1 one did not; 2 bad usage; 3 there is no GPU, so nothing was measured.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE_BYTES = 16_000_000
NO_GPU = 3
_GRACE_SECONDS = 5
_SHOWN_LINES = 12  # of the log of a step that did not pass
_ALL_PATHS = "--path cudnn.* --path torch.cuda.* --path triton.*"
# Each worker would compile every shape again, and so would each further dtype.
_ON_REQUEST = "--path torch.compile.cuda --path paddle.fused_add_relu --dtype fp16 --params fp32 --jobs 1"
# The grid's long reductions have few channels, but cuDNN picks its kernel by the whole shape, and fuses only
# multiples of 4. So: a ragged long reduction, a layer of ResNet-50, and one of a video model.
_WHOLE_SHAPES = (
    "--path cudnn.* --path triton.* --params fp32 --layout contiguous --layout channels_last "
    "--shape 43,4,113,109 --shape 32,256,14,14 --shape 8,64,8,28,28"
)
_running: set[subprocess.Popen[bytes]] = set()


@dataclass(frozen=True)
class Step:
    name: str
    arguments: tuple[str, ...]  # to Python
    ends_by: float  # seconds into the whole command, so that what one step saves goes to the next
    proof: str = ""  # what its log must hold, for a step that also exits 0 when it had nothing to do


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: int | None  # None: out of time
    seconds: float

    def __str__(self) -> str:
        words = {0: "passed", NO_GPU: "measured nothing", None: "ran out of time"}
        said = words.get(self.status, f"failed with status {self.status}")
        return f"{self.step.name}: {said} ({self.seconds:.0f} s)"


def stages() -> list[list[Step]]:
    """The steps of a stage run side by side. Those whose times matter run alone."""

    def script(name: str, ends_by: float) -> Step:
        return Step(name, (str(ROOT / "benchmarks" / f"gpu_{name}.py"),), ends_by)

    def sweep(name: str, options: str, ends_by: float) -> Step:
        # A relative --out, since the report shows its command.
        return Step(name, ("-m", "bnaudit", "sweep", *options.split(), "--out", name), ends_by)

    pytest = "-m pytest -m gpu -v -rsfE --tb=short -p no:cacheprovider"
    tests = str(ROOT / "tests" / "paths")
    return [
        [script("speed", 80)],
        [
            Step("paths", ("-m", "bnaudit", "paths", "--json"), 240),
            Step("tests", (*pytest.split(), tests), 240, proof=" PASSED"),
            script("checklist", 240),
            sweep("sweep-quick", f"{_ALL_PATHS} --preset quick", 270),  # whole, even if the last is cut short
            sweep("sweep-shapes", f"{_WHOLE_SHAPES} --preset quick", 270),
            sweep("sweep-others", f"{_ON_REQUEST} --preset quick --workload none", 270),
        ],
        [sweep("sweep-default", _ALL_PATHS, 440)],
    ]


def run_step(step: Step, folder: Path, started: float) -> Outcome:
    begun = time.monotonic()
    search_path = [str(ROOT), str(ROOT / "reference"), *filter(None, [os.environ.get("PYTHONPATH")])]
    with (folder / f"{step.name}.log").open("w", encoding="utf-8") as log:
        print(f"$ python {shlex.join(step.arguments)}", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *step.arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    _running.add(process)
    try:
        status = process.wait(max(0, started + step.ends_by - begun))
    except subprocess.TimeoutExpired:
        status = None
    _stop(process)
    logged = Path(log.name).read_text("utf-8", "replace")
    if status == 0 and step.proof not in logged:
        status = NO_GPU
    outcome = Outcome(step, status, time.monotonic() - begun)
    shown = [] if status in (0, NO_GPU) else logged.splitlines()[-_SHOWN_LINES:]
    print("\n    ".join([str(outcome), *shown]), flush=True)
    return outcome


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt first, so that a sweep keeps what it has and pytest prints its failures."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    _running.discard(process)


def run_stages(planned: list[list[Step]], folder: Path) -> list[Outcome]:
    started, outcomes = time.monotonic(), []
    with ThreadPoolExecutor(max(map(len, planned))) as pool:
        try:
            for stage in planned:
                outcomes += pool.map(lambda step: run_step(step, folder, started), stage)
        except KeyboardInterrupt:
            for process in list(_running):
                _stop(process)
    return outcomes


def write_archive(folder: Path, archive: Path, limit: int = ARCHIVE_BYTES) -> list[str]:
    """Pack the folder, leaving out its largest files if they do not fit. Returns their names."""
    sizes = {file: len(zlib.compress(file.read_bytes(), 1)) for file in folder.rglob("*") if file.is_file()}
    kept = sorted(sizes, key=lambda file: (sizes[file], file))
    # The estimate is on the high side, but only the archive's real size settles it.
    while True:
        if sum(sizes[file] for file in kept) < 2 * limit:
            with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
                for file in sorted(kept):
                    tar.add(file, Path(archive.name.removesuffix(".tar.gz")) / file.relative_to(folder))
            if archive.stat().st_size <= limit:
                return [str(file.relative_to(folder)) for file in sizes if file not in kept]
        kept.pop()


def exit_status(outcomes: list[Outcome], planned: int) -> int:
    statuses = {outcome.status for outcome in outcomes}
    if len(outcomes) < planned or statuses - {0, NO_GPU}:
        return 1
    if NO_GPU not in statuses:
        return 0
    # Only a machine on which no sweep measured anything has no GPU; otherwise something is missing from it.
    return 1 if any(o.step.name.startswith("sweep") and o.status == 0 for o in outcomes) else NO_GPU


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("bnaudit-runs"), metavar="DIR", help="for the archive"
    )
    out = parser.parse_args().out.expanduser()
    archive = out / f"gpu-{datetime.now(UTC):%Y%m%d-%H%M%S}.tar.gz"
    try:
        out.mkdir(parents=True, exist_ok=True)
        archive.touch(exist_ok=False)
    except OSError as error:
        parser.exit(2, f"cannot write to {out}: {error.strerror}\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # still leave the archive
    with tempfile.TemporaryDirectory(prefix="bnaudit-gpu-") as temporary:
        folder = Path(temporary)
        planned = stages()
        outcomes = run_stages(planned, folder)
        status = exit_status(outcomes, sum(map(len, planned)))
        verdicts = {
            0: "Every step passed.",
            1: "Not every step passed.",
            NO_GPU: "No GPU: nothing was measured.",
        }
        (folder / "summary.txt").write_text("".join(f"{line}\n" for line in (*outcomes, verdicts[status])))
        for name in write_archive(folder, archive):
            print(f"Left out of the archive for its size: {name}")
    print(f"{verdicts[status]} Logs and runs: {archive}")
    return status


if __name__ == "__main__":
    sys.exit(main())
