"""Do one part of all that needs a GPU, in under 9 minutes, and leave an archive.

    python benchmarks/gpu_all.py [cudnn | torch | fused] [--out DIR]

The first part is the most valuable, and the default. reports/collect_gpu.py reads the archives.
bnaudit need not be installed. It carries on past a step that fails or runs out of time.
Exit status: 0 every step passed; 1 one did not; 2 bad usage, or a package is missing;
3 there is no GPU, so nothing was measured.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE_BYTES = 16_000_000
NO_GPU = 3
_GRACE_SECONDS = 5
_SHOWN_LINES = 12  # of the log of a step that did not pass
ARCHIVE_VERSION = 1
JOBS = 6  # CUDA contexts in a sweep. Each needs about 8 GB for the largest layer in fp32
_running: set[subprocess.Popen[bytes]] = set()


@dataclass(frozen=True)
class Step:
    name: str
    arguments: tuple[str, ...]  # to Python
    ends_by: float  # seconds into the part, so that what one step saves goes to the next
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


def _sweep(name: str, options: str, ends_by: float, jobs: int = JOBS) -> list[Step]:
    """It runs alone, since it times its workloads. --out is relative, as the report shows the command."""
    arguments = "-m", "bnaudit", "sweep", *options.split(), "--jobs", str(jobs), "--out", name
    return [Step(f"sweep-{name}", arguments, ends_by)]


def parts() -> dict[str, list[list[Step]]]:
    """Each part's stages. The steps of a stage run side by side."""
    whole = "--params fp32 --preset quick --every-layer"
    cudnn = f"--path cudnn.* {whole}"
    fused = f"--path triton.* --path cudnn.fused_add_relu --path torch.cuda.add_relu {whole}"
    # Each worker would compile every shape again, and so would each further dtype.
    others = (
        "--path torch.compile.cuda --path paddle.fused_add_relu --params fp32 --preset quick --workload none"
    )
    watch = "--device cuda --autocast fp16 --batch 64 --steps 50 --out watch"
    pytest = "-m pytest -m gpu -v -rsfE --tb=short -p no:cacheprovider"
    return {
        # A sweep measures its layers first. The rest of its time is for diagnosis.
        "cudnn": [
            _sweep("fp16", f"{cudnn} --dtype fp16", 240),
            _sweep("bf16", f"{cudnn} --dtype bf16", 360),
            _sweep("fp32", f"{cudnn} --dtype fp32", 490),
        ],
        "torch": [
            [
                Step("paths", ("-m", "bnaudit", "paths", "--json"), 160),
                Step("tests", (*pytest.split(), str(ROOT / "tests" / "paths")), 160, proof=" PASSED"),
                Step("checklist", (str(ROOT / "benchmarks" / "gpu_checklist.py"),), 160),
            ],
            [Step("watch", (str(ROOT / "benchmarks" / "watch_resnet50.py"), *watch.split()), 200)],
            _sweep("fp16", "--path torch.cuda.* --path cudnn.* --dtype fp16", 345),
            _sweep("bf16", "--path torch.cuda.* --preset quick --dtype bf16", 420),
            _sweep("fp32", "--path torch.cuda.* --preset quick --dtype fp32", 490),
        ],
        "fused": [
            _sweep("fp16", f"{fused} --dtype fp16", 200),
            _sweep("others", f"{fused.removesuffix(' --every-layer')} --dtype bf16 --dtype fp32", 340),
            _sweep("compiled", f"{others} --dtype fp16", 490, jobs=1),
        ],
    }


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
    # A run's page is made again from the run.
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "index.html"]
    kept = sorted(files, key=lambda file: (file.stat().st_size, file))
    while True:
        with tarfile.open(archive, "w:xz", preset=2) as tar:
            for file in sorted(kept):
                tar.add(file, file.relative_to(folder))
        if archive.stat().st_size <= limit:
            return [str(file.relative_to(folder)) for file in files if file not in kept]
        kept.pop()


def exit_status(outcomes: list[Outcome], planned: int) -> int:
    statuses = {outcome.status for outcome in outcomes}
    if len(outcomes) < planned or statuses - {0, NO_GPU}:
        return 1
    if NO_GPU not in statuses:
        return 0
    # Only a machine on which no sweep measured anything has no GPU; otherwise something is missing from it.
    return 1 if any(o.step.name.startswith("sweep") and o.status == 0 for o in outcomes) else NO_GPU


def run_part(part: str, planned: list[list[Step]], archive: Path, *, is_rehearsal: bool = False) -> int:
    with tempfile.TemporaryDirectory(prefix="bnaudit-gpu-") as temporary:
        folder = Path(temporary)
        outcomes = run_stages(planned, folder)
        status = exit_status(outcomes, sum(map(len, planned)))
        steps = list(map(str, outcomes))
        summary = {"version": ARCHIVE_VERSION, "part": part, "rehearsal": is_rehearsal, "steps": steps}
        (folder / "part.json").write_text(json.dumps(summary, indent=1))
        for name in write_archive(folder, archive):
            print(f"Left out of the archive for its size: {name}")
            status = 1
    verdicts = {0: "Every step passed.", 1: "Not every step passed.", NO_GPU: "No GPU: nothing was measured."}
    print(f"{verdicts[status]} Logs and runs: {archive}")
    return status


def missing_packages(part: str) -> list[str]:
    """Those that the part needs and this Python lacks. Each is imported under the name that pip knows."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [re.split("[<>=]", line)[0] for line in requirements]
    needed += {"torch": ["pytest"], "fused": ["triton"]}.get(part, [])
    return [name for name in needed if find_spec(name) is None]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=list(parts()), default="cudnn")
    parser.add_argument(
        "--out", type=Path, default=Path("bnaudit-runs"), metavar="DIR", help="for the archive"
    )
    options = parser.parse_args()
    if missing := missing_packages(options.part):
        parser.exit(2, f"missing packages; install them first: pip install {' '.join(missing)}\n")
    out = options.out.expanduser()
    archive = out / f"gpu-{options.part}-{datetime.now(UTC):%Y%m%d-%H%M%S}.tar.xz"
    try:
        out.mkdir(parents=True, exist_ok=True)
        archive.touch(exist_ok=False)
    except OSError as error:
        parser.exit(2, f"cannot write to {out}: {error.strerror}\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # still leave the archive
    return run_part(options.part, parts()[options.part], archive)


if __name__ == "__main__":
    sys.exit(main())
