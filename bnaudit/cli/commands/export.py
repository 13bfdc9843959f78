from pathlib import Path
from typing import Annotated

import typer

from bnaudit.cli import options
from bnaudit.errors import InputError
from bnaudit.norms.ops import OPS


def command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype", metavar="DTYPE", help="fp32, fp16, bf16 or fp64. Repeatable.  [default: fp32]"
        ),
    ] = None,
    op: options.Op = None,
    params: options.Params = None,
    range: options.Ranges = None,
    layout: Annotated[
        str,
        typer.Option(metavar="NAME", help="contiguous for (N, C, ...) files, channels_last for (N, ..., C)."),
    ] = "contiguous",
    shape: Annotated[
        list[str] | None, typer.Option(metavar="N,C,H,W", help="Export your own sizes only. Repeatable.")
    ] = None,
    groups: options.Groups = None,
    preset: Annotated[str, typer.Option(metavar="NAME", help="quick, default or deep.")] = "quick",
    seed: options.Seed = None,
    fused: Annotated[
        bool,
        typer.Option("--fused-add-relu", help="Add z, for relu(BN(x) + z), or another op's norm(x + z)."),
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a preset's inputs as .npy files, for a program of your own.

    Each case gets a numbered folder. Have the program write y.npy, and any other outputs, into it; then run
    `bnaudit check DIR`.
    """
    import shlex

    from bnaudit.cli import terminal
    from bnaudit.dumps.exporting import export
    from bnaudit.engine.capacity import workers_for
    from bnaudit.engine.request import SweepRequest
    from bnaudit.system.progress import progress_bar
    from bnaudit.wording import counted

    request = SweepRequest(
        op=op,
        groups=groups,
        dtype=dtype or "fp32",
        params=params,
        range=range,
        layout=layout,
        shape=shape,
        preset=preset,
        seed=seed,
    )
    plan = request.plan()
    if plan.layouts not in (("contiguous",), ("channels_last",)):
        raise InputError("an export has one layout: contiguous or channels_last")
    if not OPS[plan.op].has_channels and plan.layouts != ("contiguous",):
        raise InputError(f"{plan.op} is over the last axis already, so its export is contiguous")
    workers_for(plan, 1)  # refuses a shape that cannot fit in memory
    out = out.expanduser()
    with progress_bar() as progress:
        manifest = export(plan, fused, out, overwrite, progress)
    terminal.say(f"Wrote {counted(len(manifest.cases), 'case')} to {out}.")
    terminal.say(
        f"Write y.npy into each case's folder, then run: {shlex.join(['bnaudit', 'check', str(out)])}"
    )
