"""The ResNet-50 figures in docs/model.md. Needs the `hf` and `notebooks` extras, and Linux.

python benchmarks/model_resnet50.py speed     # the default audit, at batch 16
python benchmarks/model_resnet50.py memory    # 2 batches against 8
python benchmarks/model_resnet50.py report    # makes reports/resnet50 again
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from model_photos import write_photos

REPORT = Path("reports/resnet50")


def audit(folder, *options):
    command = [
        sys.executable,
        "-m",
        "bnaudit",
        "model",
        "hf:microsoft/resnet-50",
        "--data",
        "photos",
        *options,
    ]
    start = time.monotonic()
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)  # this child's peak, and not the largest so far
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"the audit exited with status {child.returncode}")
    print(
        f"{' '.join(options) or 'default'}: {time.monotonic() - start:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


def speed(folder):
    audit(folder)


def memory(folder):
    for samples in ("4", "16"):
        audit(folder, "--batch-size", "2", "--samples", samples, "--no-train")


def report(folder):
    audit(folder, "--dtype", "fp16,bf16", "--policy", "all", "--out", str(REPORT))
    shutil.copytree(folder / REPORT, Path(__file__).parent.parent / REPORT, dirs_exist_ok=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, report)}
    if not sys.argv[1:] or set(sys.argv[1:]) - parts.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"))
        for name in sys.argv[1:]:
            parts[name](Path(scratch))
