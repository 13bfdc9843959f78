"""Make this folder's run, its page and confirmed.md again. It needs every framework's extra.

python reports/frameworks/make.py [OPTION...]    # further options of `bnaudit sweep`, such as --dtype fp32
"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from refresh import ROOT, bnaudit, pack

RUN = Path("reports/frameworks")
PATHS = ("torch.cpu.c*", "torch.compile.*", "onnxruntime.*", "flax.*", "keras.*", "paddle.*")
OPTIONS = "--preset quick --params fp32 --layout contiguous --layout channels_last --jobs 1 --timeout 600"


def sweep():
    paths = (word for path in PATHS for word in ("--path", path))
    bnaudit("sweep", *paths, *OPTIONS.split(), *sys.argv[1:], "--out", str(RUN), "--overwrite")


def confirm():
    with (ROOT / RUN / "confirmed.md").open("w") as table:
        command = [sys.executable, "benchmarks/frameworks_confirm.py", RUN]
        subprocess.run(command, cwd=ROOT, stdout=table, check=True)


if __name__ == "__main__":
    sweep()
    pack(ROOT / RUN)
    confirm()
