"""`bnaudit.assert_accurate`: the check that needs no baseline."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from bnaudit.engine.first_calls import first_calls
from bnaudit.engine.stages import RunBuilder
from bnaudit.executor import open_executor
from bnaudit.gate.compare.comparison import replay_command, selector_for
from bnaudit.gate.gated_path import is_glob, named
from bnaudit.gate.options import applies, plan_for
from bnaudit.inputs.grid import grid
from bnaudit.results import RunData
from bnaudit.results.case_errors import CaseErrors
from bnaudit.results.pass_or_fail import Outcome
from bnaudit.results.strictness import Strictness
from bnaudit.system.progress import Progress
from bnaudit.wording import joined, number, printable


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
    with open_executor(named(kernel, interpret, plan.op)) as executor:
        plan = plan if "op" in plan.named else plan.but(op=executor.own_op())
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
        builder.advise()
        run = replace(builder.run, complete=True)
    if failures := Outcome(run, strictness).failures:
        raise AssertionError(printable("\n".join([*failures, *run.remarks, *_examples(run, strictness)])))
    if scopes := _scopes(run):
        message = printable("\n".join(scopes))
        try:
            warnings.warn(message, stacklevel=2)
        except UserWarning:  # `-W error` must not turn a pass into a failure; `require_all` is for that
            warnings.showwarning(message, UserWarning, __file__, 0, line="")


def _scopes(run: RunData) -> list[str]:
    """What the kernel left out of a pass. The caller can see its own options."""
    lines = [f"{r.target}: passes on {r.coverage.scope}" for r in run.results if r.cases and r.coverage.gaps]
    for path in run.paths:
        measured = list(dict.fromkeys(r.dtype for r in run.results if r.path == path.name and r.cases))
        if others := [dtype for dtype in run.plan.dtypes if measured and dtype not in measured]:
            lines.append(f"{path.name}: passes in {joined(measured)}; not run in {joined(others, 'or')}")
    return lines


def _examples(run: RunData, strictness: Strictness) -> list[str]:
    """The worst failing case and the smallest."""
    failing = [m for m in run.measurements if strictness.rejects_call(m)]
    if not failing:
        return []
    worst = max(failing, key=strictness.severity)
    smallest = min(failing, key=lambda m: m.recipe.elements)
    lines = []
    for label, m in [("worst", worst), ("smallest", smallest)][
        : 1 + (smallest.recipe.elements < worst.recipe.elements)
    ]:
        entry = CaseErrors.of(m)
        lines.append(f"{label}: {m.path}, {m.recipe.describe()}")
        if m.fault or not m.outputs:
            lines += [f"  {line}" for line in f"{entry}: {m.message}".splitlines()]
        for name in strictness.outputs:
            if name in m.outputs and strictness.rejects(m.outputs[name]):
                figure = replace(entry.figures[name], ratio=m.outputs[name].ratio)
                ulps = (
                    f", up to {number(m.outputs[name].max_ulp)} ULPs"
                    if strictness.max_ulp is not None
                    else ""
                )
                # The element on record is the worst by the ratio, which need not be the one over in ULPs.
                detail = figure.detail if strictness.max_ulp is None or m.outputs[name].exceeds() else ""
                lines.append(f"  {name}: {figure}{f' ({detail})' if detail else ''}{ulps}")
        if selector := selector_for(run.path_info(m.path)):
            lines.append(f"  replay: {replay_command(selector, m.recipe, m.threads)}")
    return lines
