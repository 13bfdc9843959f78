"""Rehearse benchmarks/gpu_all.py and reports/collect_gpu.py without a GPU, and hold each step to its budgets.

    python benchmarks/gpu_rehearsal.py [PART]... [--step NAME] [--out DIR]

The paths' own code runs on the tests' doubles, under names of their own, so this says nothing of any GPU.
The part `fused` needs Triton. It exits 1 if a step fails or overspends.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gpu_all import JOBS, ROOT, Step, parts, run_part

sys.path.insert(0, str(ROOT / "tests"))

from paths.gpu.rehearsal.ledger import spent

from bnaudit.paths.profiler import BUDGET

# For each step. Six workers with the largest layer fit an 80 GB card. The others each allow about half a
# minute, assuming 0.1 ms to parse a record, 2 s for a compilation on each worker, and copies at 5 GB/s.
# The cuDNN double is sound, so diagnosing a real defect would add calls.
BUDGETS = {
    "processes": JOBS,
    "sessions in a process": BUDGET,
    "profiler records": 400_000,
    "compilations": 100,
    "GB to the device": 80,
    "GB to the host": 80,
}
_SLOWER = 10  # times the GPU's limits on time: the doubles compute in float64, on few cores


def on_the_host(step: Step, ledger: Path) -> Step:
    launch = str(ROOT / "tests" / "paths" / "gpu" / "rehearsal" / "launch.py"), str(ledger)
    arguments = step.arguments
    if step.name.startswith("sweep"):
        arguments = *launch, *arguments[2:]
    elif step.name == "checklist":
        arguments = *launch, "checklist"
    elif step.name == "watch":
        arguments = *arguments, *["--device", "cpu", "--batch", "2", "--side", "64", "--steps", "2"]
    elif step.name == "tests":  # each test that runs on a GPU also runs on the doubles, if it can
        arguments = *arguments[:-1], f"{arguments[-1]}/gpu", "-m", "not (gpu or cuda_build or slow)"
    ledger.mkdir(parents=True)
    return replace(step, arguments=arguments, ends_by=step.ends_by * _SLOWER)


def figures(ledger: Path) -> dict[str, float]:
    processes, compiled = spent(ledger)
    return {
        "processes": len(processes),
        "sessions in a process": max((own["sessions"] for own in processes), default=0),
        "profiler records": sum(own["records"] for own in processes),
        "compilations": len(compiled),
        "GB to the device": round(sum(own["sent"] for own in processes) / 1e9, 1),
        "GB to the host": round(sum(own["fetched"] for own in processes) / 1e9, 1),
        "calls": sum(own["calls"] for own in processes),
    }


def rehearse(names: list[str], only: str | None, out: Path) -> int:
    statuses, rows, archives = [], {}, []
    for name in names:
        stages = [kept for stage in parts()[name] if (kept := [s for s in stage if only in (None, s.name)])]
        planned = [
            [on_the_host(step, out / "ledger" / name / step.name) for step in stage] for stage in stages
        ]
        archives.append(out / f"rehearsal-{name}.tar.xz")
        statuses.append(run_part(name, planned, archives[-1], is_rehearsal=True))
        print(f"The archive has {archives[-1].stat().st_size / 1e6:.1f} MB.")
        rows |= {
            f"{name}: {s.name}": figures(out / "ledger" / name / s.name) for stage in stages for s in stage
        }
    collect = [sys.executable, ROOT / "reports" / "collect_gpu.py", *archives, "--into", out / "report"]
    statuses.append(subprocess.run(collect).returncode)
    print(f"\n| Step | {' | '.join(BUDGETS)} | calls |\n{'|---' * (len(BUDGETS) + 2)}|")
    for name, row in {"budget": BUDGETS, **rows}.items():
        if row["processes"]:
            print(f"| {name} | {' | '.join(f'{figure:,}' for figure in row.values())} |")
    over = [f"{name}: {key}" for name, row in rows.items() for key in BUDGETS if row[key] > BUDGETS[key]]
    print(f"\nOver budget: {'; '.join(over) or 'nothing'}")
    return int(any(statuses) or bool(over))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts()))
    parser.add_argument("--step", metavar="NAME", help="only this step of each part")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder, to keep the archives and the report"
    )
    options = parser.parse_args()
    names = list(dict.fromkeys(options.parts or parts()))
    for name in names:
        if name not in parts():
            parser.error(f"unknown part {name!r}: choose from {', '.join(parts())}")
        if options.step not in (None, *(steps := [step.name for stage in parts()[name] for step in stage])):
            parser.error(f"{name} has no step {options.step!r}: choose from {', '.join(steps)}")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists already")
    with tempfile.TemporaryDirectory() as temporary:
        return rehearse(names, options.step, (options.out or Path(temporary)).resolve())


if __name__ == "__main__":
    sys.exit(main())
