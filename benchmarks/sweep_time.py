"""The figures under "Sweeps" in docs/speed.md: whole commands, beside those of an earlier commit.

python benchmarks/sweep_time.py [--against COMMIT] [--repeats N] [PART...]

The parts are commands, shares and scaling. It needs a git checkout, and idle cores.
"""

import argparse
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bnaudit.system.machine import usable_cores

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("bnaudit", "reference/bnaudit_reference")
QUICK = "sweep --dtype fp16 --preset quick --out run --kernel bnaudit.selftest.catalogue:"
DEFAULT, FAULTY, SOUND = "sweep --dtype fp16 --out run", f"{QUICK}one_pass_variance", f"{QUICK}two_pass"
DEFECT = re.compile(r"in one pass|\(one_pass_variance")  # as each version names it

# It times one call of each front end in its own process, and adds up the time spent inside the kernel.
SHARES = """
import time, pytest, bnaudit
from bnaudit.executor.measuring import Measurer
from bnaudit.selftest.catalogue import two_pass

@pytest.fixture(autouse=True)
def timed(request, monkeypatch):
    inside, call = [], Measurer._call
    def counted(*arguments):
        outputs = call(*arguments)
        inside.append(outputs.seconds or 0)
        return outputs
    monkeypatch.setattr(Measurer, "_call", counted)
    start = time.perf_counter()
    yield
    own = time.perf_counter() - start - sum(inside)
    print(f"\\n| {request.function.__doc__} | {sum(inside):.1f} | {own:.1f} |")

def test_gate(bn_audit):
    "a gate test"
    bn_audit(two_pass, "fp16")

def test_assertion():
    "`assert_accurate`"
    bnaudit.assert_accurate(two_pass, "fp16")

def test_sweep():
    "a quick `bnaudit.sweep`"
    assert bnaudit.sweep(two_pass, dtype="fp16", preset="quick").outcome == "pass"
"""
# The command, with the grid of each of several seeds.
MORE_CASES = """
import sys
from bnaudit import cli
from bnaudit.engine import sweeping
times, grid = int(sys.argv.pop(1)), sweeping.grid
sweeping.grid = lambda plan: [point for seed in range(times) for point in grid(plan.but(seed=seed))]
cli.main()
"""


class Figures(NamedTuple):
    seconds: float
    cpu_seconds: float
    first_defect: float  # seconds until a line names it
    peak_gb: float  # of all its processes together
    folder_mb: float


def memory(pid):
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    return 0


def install(commit, folder):
    """A copy as pip leaves it, with empty caches. Returns the environment that runs it."""
    source, packages = ROOT, folder / "site-packages"
    if commit:
        source = folder / "source"
        source.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    for package in PACKAGES:
        shutil.copytree(source / package, packages / Path(package).name)
    subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), str(folder / "cache"))
    return os.environ | caches | {"PYTHONPATH": str(packages)}


def measure(environment, arguments, start=("-m", "bnaudit")):
    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        lines, peak, cpu, began = [], 0, cpu_seconds(), time.perf_counter()
        command = [sys.executable, *start, *arguments.split()]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **output) as process:
            timed_lines = ((time.perf_counter() - began, line) for line in process.stdout)
            reading = threading.Thread(target=lines.extend, args=[timed_lines])
            reading.start()
            while reading.is_alive():
                peak = max(peak, memory(process.pid))
                reading.join(1)  # seldom, since looking takes a core from the sweep
        seconds = time.perf_counter() - began
        if process.returncode not in (0, 1):
            sys.exit("".join(line for _, line in lines))
        first = next((at for at, line in lines if DEFECT.search(line)), float("nan"))
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        return Figures(seconds, cpu_seconds() - cpu, first, peak / 1e9, size / 1e6)


def first_run_adds(environment):
    """The later run follows at once, since a shared machine's speed drifts."""
    shutil.rmtree(environment["XDG_CACHE_HOME"], ignore_errors=True)
    return measure(environment, FAULTY).seconds - measure(environment, FAULTY).seconds


def commands(options, folder, now):
    both = install(options.against, folder / "before"), now
    first_runs = [statistics.median(first_run_adds(each) for _ in range(options.repeats)) for each in both]
    medians = {}
    for arguments in (DEFAULT, FAULTY, SOUND):
        pairs = [[measure(each, arguments) for each in both] for _ in range(options.repeats)]  # in turns
        medians[arguments] = [
            Figures(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*pairs, strict=True)
        ]
    default, faulty, sound = medians.values()
    rows = {
        "`bnaudit sweep --dtype fp16`, s": [each.seconds for each in default],
        "a quick sweep of a faulty kernel, s": [each.seconds for each in faulty],
        "its first defect on the screen, s": [each.first_defect for each in faulty],
        "a quick sweep of a sound kernel, s": [each.seconds for each in sound],
        "what the first run adds, s": first_runs,
        "the default sweep's use of the cores, %": [
            100 * each.cpu_seconds / each.seconds / usable_cores() for each in default
        ],
        "its peak memory, GB": [each.peak_gb for each in default],
        "its folder, MB": [each.folder_mb for each in default],
    }
    print(f"| | {options.against} | Now | Ratio |")
    for name, (before, after) in rows.items():
        print(f"| {name} | {before:.1f} | {after:.1f} | {before / after:.1f} |", flush=True)


def shares(options, folder, now):
    (folder / "test_shares.py").write_text(SHARES)
    pytest = [sys.executable, "-m", "pytest", "-qs", "test_shares.py"]
    subprocess.run([*pytest, "-k", "gate", "--bnaudit-update"], cwd=folder, env=now, capture_output=True)
    output = subprocess.check_output(pytest, cwd=folder, env=now, text=True)
    print("| | In the kernel, s | In bnaudit, s |")
    print(*(line for line in output.splitlines() if line.startswith("|")), sep="\n", flush=True)


def scaling(options, folder, now):
    measure(now, FAULTY)  # which fills the caches
    print("| Times the grid | Seconds | Peak memory, GB | Folder, MB |")
    for times in (1, 10):
        figures = measure(now, f"{times} {FAULTY}", ("-c", MORE_CASES))
        print(f"| {times} | {figures.seconds:.1f} | {figures.peak_gb:.2f} | {figures.folder_mb:.1f} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, shares, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--against", default="8776fdb")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if set(options.parts) - parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as place:
        now = install("", Path(place, "now"))
        for name in options.parts or parts:
            parts[name](options, Path(place), now)
