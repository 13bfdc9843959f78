"""`bnaudit.assert_accurate`: the check that needs no baseline."""

from collections.abc import Sequence
from dataclasses import replace

from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.screen import screen
from bnaudit.engine.first_calls import first_calls
from bnaudit.engine.stages import RunBuilder
from bnaudit.errors import warn
from bnaudit.executor import open_executor
from bnaudit.gate.gated_path import is_glob, named
from bnaudit.gate.options import applies, plan_for
from bnaudit.inputs.grid import grid
from bnaudit.results import RunData
from bnaudit.results.strictness import Strictness
from bnaudit.system.progress import Progress
from bnaudit.wording import joined, printable


def assert_accurate(
    kernel: object,
    dtype: object = None,
    *,
    limit: float | None = None,
    max_ulp: float | None = None,
    params: str | Sequence[str] | None = None,
    range: str | Sequence[str] | None = None,
    layout: str | Sequence[str] | None = None,
    shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
    output: str | Sequence[str] | None = None,
    preset: str = "quick",
    seed: int = 0,
    threads: int | None = None,
    require_all: bool = False,
    interpret: bool = False,
    op: str | None = None,
    groups: int | None = None,
    reference: object = None,
    example: object = None,
) -> None:
    """Raise AssertionError unless every error is within the limit, with no fault and no crash.

    This is `bnaudit sweep --strict` on the fixed grid alone, so every call tries the same inputs.

    kernel: a callable like torch.nn.functional.batch_norm, a class like nn.BatchNorm2d, a built-in path's
        name or glob, or "FILE.py:NAME". Measuring nothing of it is a failure.
    limit: the largest ratio that passes; 32, unless `max_ulp` is given.
    max_ulp: the largest error of any element that passes, in ULPs at its exact value.
    dtype: one or several. By default, those of fp32, fp16 and bf16 that the kernel declares.
    range: by default narrow, typical and wide.
    output: the outputs to judge, such as "y" or ["dx", "dweight"]. By default all.
    require_all: fail if the kernel declines any case. Otherwise it fails only if it declines its backward
        pass or most cases without declaring that, and a warning says what a pass left out.

    The other options are those of `bnaudit.sweep`. Whatever they name must be measured.
    Raises ValueError on bad input.
    """
    __tracebackhide__ = True
    strictness = Strictness.of(
        limit, output, range, max_ulp=max_ulp, names_paths=not is_glob(kernel), require_all=require_all
    )
    plan = plan_for(
        preset,
        op=op,
        groups=groups,
        dtype=dtype,
        params=params,
        range=range,
        layout=layout,
        shape=shape,
        seed=seed,
        threads=threads,
    )
    with open_executor(named(kernel, interpret, plan.op, reference, example)) as executor:
        plan = plan if "op" in plan.named else executor.own_plan(plan)
        points = grid(plan)
        tried = [
            first_calls(executor, path, plan, points) for path in executor.describe(plan.dtypes, plan.op)
        ]
        paths = tuple(first.path for first in tried)
        every_dtype = bool(dtype) and not is_glob(kernel)
        targets = (
            t for path in paths for t in plan.targets(path) if every_dtype or applies(path, plan, t.dtype)
        )
        builder = RunBuilder(RunData(plan, paths, tuple(targets)), executor, None, Progress())
        builder.take(tried)
        builder.measure_grid(points)
        builder.finish_measuring()
        judged = (m for m in builder.run.measurements if m.recipe.range in strictness.ranges)
        if any(map(strictness.rejects_call, judged)):
            builder.diagnose()
        builder.advise()
        run = replace(builder.run, complete=True)
    if (conclusion := Conclusion.of(run, strictness)).outcome != "pass":
        raise AssertionError(screen(conclusion))
    if scopes := _scopes(run):
        warn(printable("\n".join(scopes)))


def _scopes(run: RunData) -> list[str]:
    """What the kernel left out of a pass. The caller can see its own options."""
    lines = [f"{r.target}: passes on {r.coverage.scope}" for r in run.results if r.cases and r.coverage.gaps]
    for path in run.paths:
        measured = list(dict.fromkeys(r.dtype for r in run.results if r.path == path.name and r.cases))
        if others := [dtype for dtype in run.plan.dtypes if measured and dtype not in measured]:
            lines.append(f"{path.name}: passes in {joined(measured)}; not run in {joined(others, 'or')}")
    return lines
