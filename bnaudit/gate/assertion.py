"""`bnaudit.assert_accurate`: the check that needs no baseline."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from bnaudit.engine.request import UNPINNED
from bnaudit.engine.stages import RunBuilder
from bnaudit.executor import open_executor
from bnaudit.gate.compare.comparison import replay_command, selector_for
from bnaudit.gate.gated_path import is_glob, named
from bnaudit.gate.options import applies, plan_for
from bnaudit.inputs.grid import grid
from bnaudit.progress import Progress
from bnaudit.results import LIMIT, RunData
from bnaudit.results.case_errors import CaseErrors
from bnaudit.results.strictness import Strictness
from bnaudit.wording import joined, printable


def assert_accurate(
    kernel: object,
    dtype: object = None,
    *,
    limit: float = LIMIT,
    params: str | Sequence[str] | None = None,
    range: str | Sequence[str] | None = None,
    layout: str | Sequence[str] | None = None,
    shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
    output: str | Sequence[str] | None = None,
    preset: str = "quick",
    seed: int = 0,
    threads: int = UNPINNED,
    require_all: bool = False,
) -> None:
    """Raise AssertionError unless every ratio is within `limit`, with no fault and no crash.

    This is `bnaudit sweep --strict` on the fixed grid alone, so every call tries the same inputs.

    kernel: a callable with the signature of torch.nn.functional.batch_norm, a built-in path's name or glob,
        or "FILE.py:NAME". Measuring nothing of it is a failure.
    dtype: one or several. By default, those of fp32, fp16 and bf16 that the kernel declares.
    range: by default narrow, typical and wide.
    output: the outputs to judge, such as "y" or ["dx", "dweight"]. By default all.
    require_all: fail if the kernel declines any case. Otherwise a warning says what a pass left out.

    The other options are those of `bnaudit.sweep`. Whatever they name must be measured.
    Raises ValueError on bad input.
    """
    __tracebackhide__ = True
    strictness = Strictness.of(limit, output, range, names_paths=not is_glob(kernel), require_all=require_all)
    plan = plan_for(
        preset,
        dtype=dtype,
        params=params,
        range=range,
        layout=layout,
        shape=shape,
        seed=seed,
        threads=threads,
    )
    with open_executor(named(kernel)) as executor:
        paths = tuple(executor.describe(plan.dtypes))
        every_dtype = bool(dtype) and not is_glob(kernel)
        targets = (
            t for path in paths for t in plan.targets(path) if every_dtype or applies(path, plan, t.dtype)
        )
        builder = RunBuilder(RunData(plan, paths, tuple(targets)), executor, None, Progress())
        builder.measure_grid(grid(plan))
        run = replace(builder.run, complete=True)
    if failures := strictness.failures(run):
        raise AssertionError(printable("\n".join([*failures, *_examples(run, strictness)])))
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
    failing = [m for m in run.measurements if m.exceeds(strictness.limit, strictness.outputs)]
    if not failing:
        return []
    worst = max(failing, key=lambda m: m.severity_in(strictness.outputs))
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
            if name in m.outputs and m.outputs[name].exceeds(strictness.limit):
                figure = replace(entry.figures[name], ratio=m.outputs[name].ratio)
                lines.append(f"  {name}: {figure}{f' ({figure.detail})' if figure.detail else ''}")
        if selector := selector_for(run.path_info(m.path)):
            lines.append(f"  replay: {replay_command(selector, m.recipe, m.threads)}")
    return lines
