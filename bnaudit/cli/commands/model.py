import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED, InputError


def command(
    context: typer.Context,
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="hf:NAME, timm:NAME, torchvision:NAME or FILE.py:FACTORY.")
    ],
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="An image folder, a text file or a tensor file.  [default: noise]"),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option("--dtype", metavar="DTYPE", help="fp16, bf16 or fp32. Repeatable.  [default: fp16]"),
    ] = None,
    op: Annotated[
        str | None,
        Option("--op", metavar="NAME", help="One norm, such as layer_norm.  [default: all that it has]"),
    ] = None,
    train: Annotated[
        bool | None,
        Option(
            "--train/--no-train",
            help="Audit training on every batch, or on none.  [default: the first]",
            show_default=False,
        ),
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="The fewest steps with --train.")] = 5,
    policy: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="cast, bn_fp32, autocast, ops, folded or all.  [default: cast,bn_fp32]"),
    ] = None,
    low_precision_ops: Annotated[
        list[str] | None,
        Option(metavar="OPS", help="Try casting only these operators, such as conv2d,linear."),
    ] = None,
    advise: Annotated[bool, Option("--advise", help="Search for few layers to keep in fp32.")] = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 if a chosen policy is over a bound.")] = False,
    max_error: Annotated[
        float | None, Option(metavar="ERROR", help="Bound on the output's relative error, such as 0.01.")
    ] = None,
    max_accuracy_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Bound on the accuracy lost, in percentage points.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Samples in a batch.  [default: 16; for text, 4]")
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="The most samples to use.  [default: all; for text, 16]")
    ] = None,
    input_shape: Annotated[
        str | None, Option(metavar="C,H,W", help="Of one sample.  [default: the model's own, or a guess]")
    ] = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="Your own state dict for the model.")] = None,
    path: options.Paths = None,
    kernel: options.Kernels = None,
    native: Annotated[
        bool, Option("--native", help="Use torch's 16-bit CPU convolutions, which are slow on most CPUs.")
    ] = False,
    seed: options.Seed = None,
    threads: Annotated[int | None, Option(metavar="N", help="Threads to use.  [default: torch's]")] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find whether a model survives fp16 or bf16, and what must stay in fp32."""
    if strict and max_error is None and max_accuracy_drop is None:
        raise InputError("--strict needs a bound: --max-error or --max-accuracy-drop")

    from dataclasses import replace

    from bnaudit.cli import terminal
    from bnaudit.model.audit import audit_model
    from bnaudit.model.conclusion import screen
    from bnaudit.store import REPORT
    from bnaudit.store.audits import AUDIT_FOLDER

    AUDIT_FOLDER.check(out.expanduser() if out else options.RUNS / "model", overwrite=overwrite)
    with redirect_stdout(sys.stderr):  # a model may print
        audit = audit_model(
            spec,
            data,
            dtype=dtype,
            op=op,
            train=train,
            policy=policy,
            low_precision_ops=low_precision_ops,
            advise=advise,
            steps=steps,
            max_error=max_error,
            max_accuracy_drop=max_accuracy_drop,
            path=path,
            kernel=kernel,
            weights=weights,
            batch_size=batch_size,
            samples=samples,
            input_shape=input_shape,
            native=native,
            seed=seed or 0,
            threads=threads,
            progress=True,
        )
    audit = replace(audit, command=shlex.join(["bnaudit", *context.obj]))
    folder = out.expanduser() if out else options.new_folder("model-")
    if as_json:  # before saving, so that a full disk does not lose the result
        terminal.print_json(audit.summary())
    else:
        terminal.show(screen(audit, terminal.console().width))
    audit.save(folder, overwrite=overwrite)
    terminal.say(f"Report: {folder / REPORT}", stderr=as_json)
    if strict:
        for failure in audit.failures:
            terminal.say(terminal.text("Failed", "bold red"), f" {failure}", stderr=True)
        raise typer.Exit(EXIT_GATE_FAILED if audit.failures else 0)
