import re
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bnaudit.cli import options
from bnaudit.errors import EXIT_OF_OUTCOME, InputError


def command(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help=".npz, .safetensors, .pt, a folder of .npy files, or an answered export."
        ),
    ],
    eps: Annotated[float | None, Option(metavar="X", help="[default: the file's, or 1e-5]")] = None,
    momentum: Annotated[float | None, Option(metavar="X", help="[default: the file's, or 0.1]")] = None,
    training: Annotated[
        bool | None,
        Option("--training/--eval", help="[default: the file's, or training]", show_default=False),
    ] = None,
    relu: Annotated[
        bool | None, Option("--relu/--no-relu", help="y = relu(BN(x) + z).", show_default=False)
    ] = None,
    channel_axis: Annotated[
        int | None, Option(metavar="N", help="1 for NCHW, -1 for NHWC.  [default: whichever fits]")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(
            "--dtype", metavar="DTYPE", help="The data's true format, if saved as uint16 bits or widened."
        ),
    ] = None,
    params: Annotated[
        str | None, Option(metavar="KIND", help="cast, if the per-channel outputs were widened from it too.")
    ] = None,
    biased_running_var: Annotated[
        bool, Option("--biased-running-var", help="The running variance divides by n.")
    ] = False,
    momentum_weights_old: Annotated[
        bool, Option("--momentum-weights-old", help="Momentum weights the old value, as in ONNX and Keras.")
    ] = False,
    saves_variance: Annotated[
        bool, Option("--saves-variance", help="save_invstd holds the variance.")
    ] = False,
    op: options.Op = None,
    groups: Annotated[int | None, Option(metavar="N", help="Of a group norm.  [default: the file's]")] = None,
    rounds_before_weight: Annotated[
        bool, Option("--rounds-before-weight", help="The normalised value is rounded first, as in Llama.")
    ] = False,
    one_plus_weight: Annotated[
        bool, Option("--one-plus-weight", help="The weight is 1 + w, as in Gemma.")
    ] = False,
    rounds_sum: Annotated[
        bool, Option("--rounds-sum", help="x + z is rounded before it is normalised.")
    ] = False,
    key: Annotated[
        list[str] | None,
        Option(metavar="NAME=KEY", help="Where a tensor is, as in x=activations. Repeatable."),
    ] = None,
    limit: Annotated[
        float | None, Option(metavar="RATIO", help="The largest ratio that passes.  [default: 32]")
    ] = None,
    max_ulp: options.MaxUlp = None,
    output: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="Outputs to judge, such as y,dx.  [default: all]"),
    ] = None,
    range: Annotated[
        list[str] | None,
        Option("--range", metavar="NAME", help="Export: ranges to judge.  [default: all but extreme]"),
    ] = None,
    require_all: Annotated[
        bool, Option("--require-all", help="Export: fail if the program declined any case.")
    ] = False,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="Export: where it is, if the answers are in another folder.")
    ] = None,
    name: Annotated[str | None, Option(metavar="WORD", help="Export: call the path program.WORD.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Export: where the run goes.  [default: a new folder in bnaudit-runs]"),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Judge tensors that any program produced. Exits 1 if they fail, and 3 if they cannot tell.

    The file holds x and y, and any of weight, bias, running_mean, running_var, new_running_mean,
    new_running_var, save_mean, save_invstd, dy, dx, dweight, dbias, z, dz, eps, momentum, training and relu,
    or their usual aliases.

    A folder from `bnaudit export`, with the program's answers, gives a whole run and its report.
    """
    from dataclasses import replace

    from bnaudit.cases.case import Conventions
    from bnaudit.cli import terminal
    from bnaudit.dumps import exporting, names
    from bnaudit.dumps.judging import check_file
    from bnaudit.dumps.settings import CallSettings
    from bnaudit.results.strictness import Strictness

    settings = CallSettings(
        eps=eps,
        momentum=momentum,
        training=training,
        relu=relu,
        channel_axis=channel_axis,
        dtype=dtype,
        params=params,
        conventions=Conventions(
            biased_running_var=biased_running_var,
            momentum_weights_old=momentum_weights_old,
            saves_variance=saves_variance,
            rounds_before_weight=rounds_before_weight,
            one_plus_weight=one_plus_weight,
            rounds_sum=rounds_sum,
        ),
        op=op,
        num_groups=groups,
        from_terminal=True,
    ).with_values({})
    strictness = Strictness.of(limit, names.outputs(output), range, max_ulp=max_ulp, require_all=require_all)
    file, choices = file.expanduser(), names.parse_choices(key or ())
    file = file.parent if file.name == exporting.MANIFEST else file
    if inputs is None and not (file / exporting.MANIFEST).exists():
        of_exports: dict[str, object] = {
            "range": range,
            "require-all": require_all or None,
            "name": name,
            "out": out,
        }
        _refuse(of_exports, "applies only to the answers to an export")
        judgement = check_file(file, settings, choices, strictness)
        if as_json:
            terminal.print_json(judgement.to_json())
        else:
            terminal.show(judgement.screen(terminal.console().width))
        raise typer.Exit(EXIT_OF_OUTCOME[judgement.outcome])

    from bnaudit import store
    from bnaudit.cli import summary
    from bnaudit.dumps.export_answers import gather
    from bnaudit.system.progress import progress_bar

    of_one_call = {"eps": eps, "momentum": momentum, "training or --eval": training, "relu": relu}
    _refuse(
        {**of_one_call, "channel-axis": channel_axis, "dtype": dtype, "params": params, "groups": groups},
        "does not apply to an export, which settles it",
    )
    if name is not None and not re.fullmatch(r"[\w.-]{1,60}", name):
        raise InputError(f"--name takes letters, digits, dots, dashes and underscores, not {name!r}")
    if not file.is_dir():
        raise InputError(f"{file} is not a folder of answers")
    manifest = exporting.read_manifest((inputs or file).expanduser())
    if settings.op not in (None, manifest.plan.op):
        raise InputError(f"this export is of {manifest.plan.op}, and not of {settings.op}")
    if out:
        store.RUN_FOLDER.check(out.expanduser(), overwrite=overwrite)  # before the work
    with progress_bar() as progress:
        run = gather(file, manifest, name or "answers", settings, choices, progress)
    run = replace(run, strictness=strictness, command=shlex.join(["bnaudit", *context.obj]))
    folder = out.expanduser() if out else options.new_folder()
    store.write_run(folder, run, overwrite=overwrite)
    summary.conclude(run, folder, as_json)


def _refuse(given: dict[str, object], why: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise InputError(f"--{name} {why}")
