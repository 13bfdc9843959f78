import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from bnaudit.cli import options
from bnaudit.errors import DEFAULT_TIMEOUT, InputError


def command(
    context: typer.Context,
    dtype: options.Dtypes = None,
    path: options.Paths = None,
    kernel: options.Kernels = None,
    reference: options.Reference = None,
    example: options.Example = None,
    interpret: options.Interpret = False,
    op: options.Op = None,
    params: options.Params = None,
    range: options.Ranges = None,
    layout: options.Layouts = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="N,C,H,W", help="Audit your own sizes only, as the workload too. Repeatable."),
    ] = None,
    groups: options.Groups = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="resnet50, resnet50-eval, video, detection or mlp; for other ops transformer, unet or "
            "images; none; or a watch's folder. Repeatable.  [default: all of the op's]",
        ),
    ] = None,
    every_layer: Annotated[
        bool, typer.Option("--every-layer", help="Run all of each workload's layers, whatever the preset.")
    ] = False,
    time: Annotated[
        bool,
        typer.Option("--time", help="Time the workloads on the CPU too, for the report. It takes longer."),
    ] = False,
    preset: options.Preset = None,
    seed: options.Seed = None,
    threads: options.Threads = None,
    like: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Measure the cases of a stored run again.")
    ] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the interrupted run in --out.")] = False,
    exit_zero: options.ExitZero = False,
    strict: options.Strict = False,
    require_all: options.RequireAll = False,
    limit: options.Limit = None,
    max_ulp: options.MaxUlp = None,
    output: options.JudgedOutputs = None,
    jobs: options.Jobs = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do one part of the work, for `bnaudit merge`.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Audit batch-norm kernels, and write a report.

    Without --path or --kernel, it audits PyTorch's CPU kernels, and the GPU ones where there is a GPU.
    With --kernel, it exits 1 if that kernel fails, and 3 if the audit is inconclusive.
    """
    from dataclasses import replace

    from bnaudit import store
    from bnaudit.cli import summary, terminal
    from bnaudit.engine import sweeping
    from bnaudit.engine.request import SweepRequest
    from bnaudit.system.progress import progress_bar

    strictness = options.strictness(strict, require_all, limit, max_ulp, output, range)
    strictness = strictness and strictness.but(names_paths=bool(path or kernel))
    request = SweepRequest(
        op=op,
        groups=groups,
        dtype=dtype,
        path=path,
        kernel=kernel,
        reference=reference,
        example=example,
        interpret=interpret,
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
        like=like,
        out=out and out.expanduser(),
        overwrite=overwrite,
        resume=resume,
        shard=shard,
        jobs=jobs,
        timeout=timeout,
        scheduler=scheduler or "",
        strictness=strictness,
        command=shlex.join(["bnaudit", *context.obj]),
    )
    if strictness and request.chosen_shard():
        raise InputError("one shard cannot pass a gate; give --strict or --require-all to `bnaudit merge`")
    folder = request.out or options.new_folder()
    try:
        with progress_bar() as progress:
            run = sweeping.sweep(replace(request, out=folder), progress)
    except KeyboardInterrupt:
        if (folder / store.HEADER).exists():
            again = [
                "bnaudit",
                "sweep",
                "--resume",
                "--out",
                str(folder),
                *(["--like", str(like)] if like else []),
            ]
            terminal.say(f"Interrupted. To finish: {shlex.join(again)}", stderr=True)
        raise
    finally:
        for made in () if out else (folder, folder.parent):
            with suppress(OSError):
                made.rmdir()  # only if nothing was written
    summary.conclude(run, folder, as_json, exit_zero=exit_zero)
