import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from bnaudit.cli import options
from bnaudit.errors import EXIT_GATE_FAILED, InputError

if TYPE_CHECKING:
    from bnaudit.model.records import Assessment
    from bnaudit.model.result import ModelAudit

_SHOWN = 10  # lines of any one list; the report has the rest
_ADVICE_STYLES = {"all_safe": "green", "keep": "yellow", "not_enough": "bold red"}


def command(
    context: typer.Context,
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="hf:NAME, timm:NAME, torchvision:NAME or FILE.py:FACTORY.")
    ],
    data: Annotated[
        str | None, Option(metavar="PATH", help="An image folder or a tensor file.  [default: random input]")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option("--dtype", metavar="DTYPE", help="fp16, bf16 or fp32. Repeatable.  [default: fp16]"),
    ] = None,
    op: options.Op = None,
    train: Annotated[bool, Option("--train", help="Audit training as well as eval.")] = False,
    steps: Annotated[int, Option(metavar="N", help="The fewest training steps.")] = 5,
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
    batch_size: Annotated[int, Option(metavar="N", help="Samples in a batch.")] = 16,
    samples: Annotated[
        int | None, Option(metavar="N", help="The most samples to use.  [default: all]")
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
    """Find which of a model's batch-norm layers survive fp16 or bf16, and write a report."""
    if strict and max_error is None and max_accuracy_drop is None:
        raise InputError("--strict needs a bound: --max-error or --max-accuracy-drop")

    from dataclasses import replace

    from bnaudit.cli import terminal
    from bnaudit.model.audit import audit_model
    from bnaudit.model.result import AUDIT_FOLDER
    from bnaudit.store import REPORT
    from bnaudit.wording import counted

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
        terminal.say(
            terminal.text(audit.model, "bold"),
            f": {counted(audit.data.samples, 'sample')}, {audit.data.description}",
        )
        for result in audit.results:
            _print_result(result, audit.request.op)
    _print_caveats(audit, stderr=as_json)
    audit.save(folder, overwrite=overwrite)
    terminal.say(f"Report: {folder / REPORT}", stderr=as_json)
    if strict:
        for failure in audit.failures:
            terminal.say(terminal.text("Failed", "bold red"), f" {failure}", stderr=True)
        raise typer.Exit(EXIT_GATE_FAILED if audit.failures else 0)


def _print_list(lines: list[str], *, stderr: bool = False) -> None:
    from bnaudit.cli import terminal

    rest = [f"and {len(lines) - _SHOWN:,} more, in the report"] if len(lines) > _SHOWN else []
    for line in lines[:_SHOWN] + rest:
        terminal.say(f"  {line}", stderr=stderr)


def _print_result(result: "Assessment", op: str) -> None:
    from bnaudit.cli import terminal
    from bnaudit.model.layers.kernel_totals import kernel_columns
    from bnaudit.wording import counted, number, percent

    terminal.say()
    layers = counted(len(result.layers), "layer")
    terminal.say(
        terminal.text(f"{result.dtype} {result.mode}", "bold"),
        f": {len(result.fragile)} of {layers} fragile" if result.advice else f": {layers}, none cast",
    )
    _print_list([f"{layer.name!r}: {'; '.join(layer.reasons)}" for layer in result.layers if layer.fragile])
    ran = [policy for policy in result.policies if not policy.failure]
    figures = {
        "output error": [number(p.error) for p in ran],
        "same top class": [p.same_class for p in ran if p.agreement is not None],
        f"accuracy (float64: {percent(result.reference_accuracy or 0)} of {result.labelled:,})": [
            percent(p.accuracy) for p in ran if p.accuracy is not None
        ],
        "gradient error": [number(p.gradient_error) for p in ran if p.gradient_error is not None],
        "drift": [number(p.drift[-1]) for p in ran if p.drift],
    }
    figures = {name: column for name, column in figures.items() if column}
    table = terminal.table("against float64", *figures, right_from=1)
    for policy, *row in zip(ran, *figures.values(), strict=True):
        table.add_row(terminal.text(policy.title + (f" ({policy.detail})" if policy.detail else "")), *row)
    terminal.console().print(table)
    _print_list([f"{p.title} did not run: {p.failure}" for p in result.policies if p.failure])

    columns = kernel_columns(result.layers)
    visible = [c for c in columns if c.worst.is_visible]
    measured = [column for column in columns if column.worst.verdict != "unsupported"]
    terminal.say(result.own_kernels)
    terminal.say(f"Kernels: {len(visible)} of {len(measured)} lose enough to see in {result.dtype}")
    _print_list(
        [
            f"{c.key[0]} ({c.key[1]}, {c.key[2]} parameters) is {c.worst.verdict} on {c.worst_layer!r}: "
            + (c.worst.message or f"{c.worst.output} is off by {number(c.worst.size_ulps)} ULP")
            for c in visible
        ]
    )
    if advice := result.advice:
        terminal.say(terminal.text(advice.text, _ADVICE_STYLES[advice.verdict]))
        _print_list([advice.code] if advice.code else [])


def _print_caveats(audit: "ModelAudit", stderr: bool) -> None:
    from bnaudit.cli import terminal
    from bnaudit.wording import counted

    terminal.say(stderr=stderr)
    unaudited = [f"{entry.name!r} ({entry.kind}): {entry.reason}" for entry in audit.unaudited]
    unreadable = [f"{name}: {reason}" for name, reason in audit.data.unreadable.items()]
    for noun, lines in (("normalisation layer", unaudited), ("unreadable image", unreadable)):
        if lines:
            terminal.say(terminal.text(f"Left out {counted(len(lines), noun)}:", "yellow"), stderr=stderr)
            _print_list(lines, stderr=stderr)
    for warning in audit.warnings:
        terminal.say(terminal.text(f"Warning: {warning}", "bold yellow"), stderr=stderr)
