from pathlib import Path
from typing import Annotated

import typer

from bnaudit.cli import options
from bnaudit.errors import DEFAULT_TIMEOUT, EXIT_GATE_FAILED, InputError, NothingMeasuredError


def command(
    run: Annotated[Path | None, typer.Argument(metavar="RUN", help="A stored run.")] = None,
    finding: Annotated[
        str | None, typer.Argument(metavar="FINDING", help="A finding or a root cause, such as F1 or R1.")
    ] = None,
    worst: Annotated[
        bool, typer.Option("--worst", help="Use the finding's worst input, not its smallest.")
    ] = False,
    case: Annotated[
        str | None, typer.Option(metavar="JSON", help="A recipe, in place of RUN and FINDING.")
    ] = None,
    path: Annotated[str | None, typer.Option(metavar="NAME", help="Run it on this built-in path.")] = None,
    kernel: Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Run it on this kernel.")] = None,
    reference: options.Reference = None,
    example: options.Example = None,
    interpret: options.Interpret = False,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run one finding again, and print got and expected. Exits 1 while anything is wrong on its input."""
    from dataclasses import replace

    from bnaudit import store
    from bnaudit.cases.recipe import Recipe
    from bnaudit.cli import terminal
    from bnaudit.engine.capacity import check_fits
    from bnaudit.engine.request import SweepRequest
    from bnaudit.executor import Call, Job, open_executor
    from bnaudit.norms.ops import NORMS
    from bnaudit.results.measurement import FAULTS
    from bnaudit.store.versioned import parse_json
    from bnaudit.wording import joined

    stored, output, digest, own_threads = None, "", "", threads
    if case is not None and run is None and (path or kernel):
        try:
            recipe = Recipe.from_json(parse_json(case))
        except ValueError as problem:
            example = '{"dtype":"fp16","shape":[3,4,5,7],"eps":1e-5}'
            raise InputError(f"--case is not a recipe: {problem}; write it like {example}") from None
    elif case is None and run and finding:
        stored = store.read_run(run)
        if not stored.findings:
            raise InputError(f"{run} has no findings")
        chosen = stored.finding(finding, worst=worst)
        before, output = (chosen.worst, chosen.worst_output) if worst else (chosen.smallest, chosen.output)
        recipe, digest, threads = before.recipe, before.digest, threads or before.threads
        stored = replace(stored, paths=(stored.path_info(chosen.path),))
        terminal.say(terminal.text(f"{chosen.id} {chosen.cause}", "bold"), f": {chosen.title}")
    else:
        raise InputError("give RUN and FINDING, or --case with --path or --kernel")
    if own_threads:
        recipe = recipe.but(threads=0)
    check_fits(recipe.shape, [recipe.dtype], [recipe.layout])
    request = SweepRequest(
        op=recipe.op if recipe.op in NORMS else None,
        path=path,
        kernel=kernel,
        reference=reference,
        example=example,
        interpret=interpret,
        threads=threads,
        timeout=timeout,
    )
    sources = request.paths(stored)
    if len(sources) != 1:
        raise InputError(f"replay runs one path, and {len(sources)} were named")
    with open_executor(sources, timeout=timeout) as executor:
        (info,) = executor.describe([recipe.dtype], recipe.op)
        if reason := info.unavailable.get(recipe.dtype) or info.rules_out(recipe):
            raise NothingMeasuredError(f"{info.name} cannot run this case: {reason}")
        if stored and info.fused != stored.paths[0].fused:
            raise NothingMeasuredError(
                f"only one of {info.name} and {stored.paths[0].name} adds z and takes the ReLU"
            )
        (now,) = executor.measure(Job((Call(info.name, recipe),), threads or 1))
    if now.verdict == "unsupported":
        raise NothingMeasuredError(f"{info.name} declines this case: {now.message}")
    if digest and now.digest and not (path or kernel) and now.digest != digest:
        raise InputError(
            f"the recipe gives other inputs here (digest {now.digest}) than in the run ({digest})"
        )
    terminal.say(f"{info.name} on {recipe.describe()}")
    for name, error in now.outputs.items():
        got = "NaN or inf" if error.got is None else repr(error.got)
        figures = f"{list(error.index)}: got {got}, expected {error.exact!r} (ratio {error.ratio:.3g})"
        terminal.say(
            "  ", terminal.verdict(error.verdict), f" {name}{figures if error.index else f': {error.fault}'}"
        )
    if now.message:
        terminal.say(now.message)
    if now.exceeds():
        if output in now.outputs and not now.outputs[output].exceeds():
            left = joined([name for name, error in now.outputs.items() if error.exceeds()])
            terminal.say(f"{output} is right now. Still wrong: {left or FAULTS[now.fault]}.")
        raise typer.Exit(EXIT_GATE_FAILED)
    if output and output not in now.outputs:
        raise NothingMeasuredError(f"{info.name} gave no {output}, which is what this finding is about")
    terminal.say("The fault is gone." if finding else "Sound.")
