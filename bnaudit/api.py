"""`bnaudit.sweep`."""

import os
from collections.abc import Sequence
from pathlib import Path

from bnaudit import store
from bnaudit.engine import sweeping
from bnaudit.engine.request import SweepRequest
from bnaudit.errors import DEFAULT_TIMEOUT
from bnaudit.report import write_report
from bnaudit.report.interactive import Run

Place = str | os.PathLike[str]


def sweep(
    kernel: object = None,
    *,
    dtype: object = None,
    path: str | Sequence[str] | None = None,
    params: str | Sequence[str] | None = None,
    range: str | Sequence[str] | None = None,
    layout: str | Sequence[str] | None = None,
    shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
    workload: str | Sequence[str] | None = None,
    every_layer: bool = False,
    time: bool = False,
    preset: str | None = None,
    seed: int | None = None,
    threads: int | None = None,
    like: Place | None = None,
    out: Place | None = None,
    overwrite: bool = False,
    resume: bool = False,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    scheduler: str | None = None,
    interpret: bool = False,
    op: str | None = None,
    groups: int | None = None,
    reference: object = None,
    example: object = None,
) -> Run:
    """Audit kernels, as `bnaudit sweep` does. The options are its flags, and take one name or several.

    kernel: a callable like torch.nn.functional.batch_norm, a class like nn.BatchNorm2d, "FILE.py:NAME",
        or a list of these.
    op: "layer_norm", "rms_norm", "group_norm" or "instance_norm". By default the kernel's own, or batch norm.
    reference, example: for a kernel with any other signature, such as a fused norm: the same in plain
        PyTorch, and a tuple of arguments for both, or a function that returns one.
    out: a folder for the stored run and its report. Without one, nothing is written.
    jobs: run kernels in this many worker processes, where a crash or a hang becomes a result. By default
        only "FILE.py:NAME" gets a worker. A closure always runs in this process.

    Raises ValueError on bad input.
    """
    folder = Path(out).expanduser() if out else None
    request = SweepRequest(
        op=op,
        groups=groups,
        dtype=dtype,
        path=path,
        kernel=kernel,
        interpret=interpret,
        reference=reference,
        example=example,
        params=params,
        range=range,
        layout=layout,
        shape=shape,
        workload=workload,
        every_layer=every_layer,
        time=time,
        preset=preset,
        seed=seed,
        threads=threads,
        like=Path(like) if like else None,
        out=folder,
        overwrite=overwrite,
        resume=resume,
        jobs=jobs,
        timeout=timeout,
        scheduler=scheduler or "",
    )
    run = sweeping.sweep(request, in_workers=False)
    if folder:
        write_report([run], folder / store.REPORT)
    return Run(run, folder)
