from pathlib import Path
from typing import Annotated

import typer

from bnaudit.cli import options
from bnaudit.errors import InputError


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Every shard's folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the whole run.")],
    overwrite: options.Overwrite = False,
    strict: options.Strict = False,
    limit: options.Limit = None,
    output: options.JudgedOutputs = None,
    as_json: options.Json = False,
) -> None:
    """Join the shards of one sweep into a whole run."""
    from bnaudit import paths
    from bnaudit.cli import summary
    from bnaudit.engine.merging import merge
    from bnaudit.engine.strictness import Strictness

    if not strict and (limit is not None or output):
        raise InputError("--limit and --output apply only with --strict")
    strictness = Strictness.of(limit, output) if strict else None
    run = merge(runs, out.expanduser(), overwrite=overwrite)
    names = {path.name for path in run.paths}
    is_bare_sweep = names == {path.name for path in paths.matching([])}
    summary.conclude(run, out.expanduser(), as_json, strictness, () if is_bare_sweep else names)
