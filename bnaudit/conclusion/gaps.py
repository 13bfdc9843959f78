"""What a run did not test."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from bnaudit import paths as registry
from bnaudit.conclusion.path_names import families, title_of
from bnaudit.norms.ops import OPS
from bnaudit.results import Result, RunData
from bnaudit.results.plan import PRESET_NAMES
from bnaudit.results.tally import grouped
from bnaudit.wording import counted, gist, joined

NEVER_TRIED = (
    "second derivatives, autocast, concurrent calls, aliased inputs, empty axes other than the batch, "
    "and overruns of its own buffers"
)


class Gap(NamedTuple):
    what: str  # completes "not tested: ..."
    why: str = ""
    path: str = ""  # the titles of those that have it, unless it is the whole run's


def _of_paths(run: RunData, results: list[Result]) -> Iterator[Gap]:
    """Paths, dtypes and kinds of parameters in which nothing was measured."""
    idle: list[tuple[str, str]] = []
    for path, own in grouped(results, lambda result: result.path).items():
        info, lacking = run.path_info(path), [r for r in own if not any(t.cases for t in r.by_range.values())]
        if len(lacking) == len(own) and not info.is_kernel:
            offered = [r for r in own if not info.why_not(r.dtype, r.params)] or own
            idle.append((path, gist(offered[0].reason)))
        elif not info.signature_mismatch:
            for reason, alike in grouped(lacking, lambda result: gist(result.reason)).items():
                dtypes = {r.dtype for r in own if r not in alike}
                kinds = (r.target.describe_kind() if r.dtype in dtypes else r.dtype for r in alike)
                yield Gap(joined(list(dict.fromkeys(kinds))), reason, title_of(run, path))
    for reason, pairs in grouped(idle, lambda pair: pair[1]).items():
        yield Gap(families([path for path, _ in pairs]), reason)
    present, usual = {path.name for path in run.paths}, {p.name for p in registry.matching([], run.plan.op)}
    if present == usual and (others := {p.name for p in registry.matching(["*"], run.plan.op)} - usual):
        yield Gap(families(sorted(others)), "add --path '*'")


def _of_cases(run: RunData, measured: list[Result]) -> Iterator[Gap]:
    for path, own in grouped(measured, lambda result: result.path).items():
        each = {r.target: (*r.coverage.gaps, joined(r.coverage.untried)) for r in own}
        for gap in dict.fromkeys(gap for gaps in each.values() for gap in gaps if gap):
            kinds = [target.describe_kind() for target, gaps in each.items() if gap in gaps]
            yield Gap(
                gap if len(kinds) == len(own) else f"{gap} in {joined(kinds)}", path=title_of(run, path)
            )
        if wide := sum(m.is_too_wide for result in own for m in run.counted(result.target)):
            yield Gap(
                f"some results of {counted(wide, 'case')}", "the bound is too wide there", title_of(run, path)
            )
    yield from map(Gap, measured[0].coverage.narrowed)
    if len(run.plan.params) == 1 and any(result.target.chosen_params for result in measured):
        yield Gap("16-bit parameters" if run.plan.params == ("fp32",) else "fp32 parameters")
    if not run.plan.shapes:
        deeper = PRESET_NAMES[PRESET_NAMES.index(run.plan.preset) + 1 :]
        deeper = () if OPS[run.plan.op].has_reference else deeper
        largest = max(result.coverage.largest_n for result in measured)
        why = (
            f"--preset {run.plan.preset} stops there, and --preset {deeper[0]} goes further" if deeper else ""
        )
        recipes = [m.recipe for result in measured for m in run.counted(result.target) if not m.is_declined]
        op, elements = OPS[run.plan.op], max(recipe.elements for recipe in recipes)
        rows = [] if op.spans_batch else [f"{max(recipe.rows for recipe in recipes):,} {op.unit}s"]
        yield Gap(
            f"over {joined([f'{largest:,} values per {op.unit}', *rows, f'{elements:,} elements'], 'or')}",
            why,
        )
    if not (OPS[run.plan.op].has_reference or any(workload.measurements for workload in run.workloads)):
        yield Gap("the layers of real networks")
    yield Gap(NEVER_TRIED)


def gaps_of(run: RunData, paths: Collection[str]) -> tuple[Gap, ...]:
    results = [result for result in run.results if result.path in paths]
    measured = [
        result for result in results if result.cases and not run.path_info(result.path).signature_mismatch
    ]
    gaps = [*_of_paths(run, results), *(_of_cases(run, measured) if measured else ())]
    if dtypes := [name for name in ("fp32", "fp16", "bf16") if name not in run.plan.dtypes]:
        gaps.insert(0, Gap(joined(dtypes), "see --dtype"))
    is_alone = len({result.path for result in measured}) < 2
    alike = grouped(gaps, lambda gap: gap[:2])
    return tuple(
        own[0]._replace(path="" if is_alone else joined([gap.path for gap in own])) for own in alike.values()
    )
