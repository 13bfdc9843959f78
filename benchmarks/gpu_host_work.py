"""Time what the host does for the first sweep of benchmarks/gpu_all.py, at real size and with a cold cache.

    python benchmarks/gpu_host_work.py

In place of cuDNN, PyTorch's CPU kernel computes the distinct channels, which takes longer than a GPU would
for all. So this bounds the time to the workloads' answer, but for starting CUDA and profiling.
"""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bnaudit.paths import resolve
from bnaudit.paths.builtin.torch_cpu import run_dispatched
from bnaudit.system.progress import Progress


def _on_one_copy(case):
    return replace(run_dispatched(replace(case, width=0)), one_copy=bool(case.width))


def _like(name):
    here = {"why_unavailable": lambda dtype: None, "libraries": dict, "device": "cpu:0"}
    return replace(resolve(name), run=_on_one_copy, **here)


first, second, fused = map(_like, ("cudnn.spatial", "cudnn.persistent", "cudnn.fused_add_relu"))


class Stages(Progress):
    began = time.monotonic()

    def start(self, stage, total=None):
        print(f"{time.monotonic() - self.began:4.0f} s: {stage}", flush=True)
        if stage == "grid":  # which follows the workloads
            raise SystemExit


if __name__ == "__main__":
    from bnaudit import store
    from bnaudit.engine.request import SweepRequest
    from bnaudit.engine.sweeping import sweep

    kernels = [f"{__file__}:{name}" for name in ("first", "second", "fused")]
    options = {"dtype": "fp16", "params": "fp32", "preset": "quick", "every_layer": True}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = f"{folder}/cache"
        with suppress(SystemExit):
            sweep(SweepRequest(kernel=kernels, out=Path(folder, "run"), **options), Stages())
        judged = [m for m in store.read_run(Path(folder, "run")).measurements if m.outputs]
    print(f"{len(judged):,} calls were judged, on {sum(m.recipe.elements for m in judged):.2g} elements.")
