from pathlib import Path
from typing import Annotated

import typer

from bnaudit.cli import options


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Every shard's folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the whole run.")],
    overwrite: options.Overwrite = False,
    exit_zero: options.ExitZero = False,
    strict: options.Strict = False,
    require_all: options.RequireAll = False,
    limit: options.Limit = None,
    max_ulp: options.MaxUlp = None,
    output: options.JudgedOutputs = None,
    as_json: options.Json = False,
) -> None:
    """Join the shards of one sweep into a whole run."""
    from dataclasses import replace

    from bnaudit import paths
    from bnaudit.cli import summary
    from bnaudit.engine.merging import merge

    strictness = options.strictness(strict, require_all, limit, max_ulp, output)
    run = merge(runs, out.expanduser(), overwrite=overwrite)
    is_bare_sweep = {path.name for path in run.paths} == {path.name for path in paths.matching([])}
    run = replace(run, strictness=strictness and strictness.but(names_paths=not is_bare_sweep))
    summary.conclude(run, out.expanduser(), as_json, exit_zero=exit_zero)
