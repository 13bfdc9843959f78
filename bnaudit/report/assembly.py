"""Gathers what the report's templates show."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.report import charts, overview, trend
from bnaudit.report.causes import is_counted
from bnaudit.report.cells import EVERY_OUTPUT, outputs_in
from bnaudit.report.detail import Detail, workload_details
from bnaudit.report.maps import HeatMap, magnitude_map, offset_maps
from bnaudit.report.page import render
from bnaudit.report.speed import timing_tables
from bnaudit.report.statistics import BIN_LABELS, PERCENTILES
from bnaudit.results import RunData
from bnaudit.results.bug_report import bug_report
from bnaudit.results.measurement import FAULTS
from bnaudit.results.regression import Rule
from bnaudit.results.root_causes import SAME_AS_TORCH


def report_page(runs: Sequence[RunData], names: Sequence[str]) -> str:
    run = runs[-1]
    outputs = [EVERY_OUTPUT, *outputs_in(run.measurements)]
    details = [Detail.of(r, run.by_target[r.target]) for r in run.results if run.by_target[r.target]]
    return render(
        "report.html",
        **overview.first_screen(run),
        series=_series(runs, names) if len(runs) > 1 else None,
        environment=overview.environment(run),
        bug_report=bug_report,
        counted_findings=[finding for finding in run.findings if is_counted(finding)],
        SAME_AS_TORCH=SAME_AS_TORCH,
        outputs=outputs,
        offset_maps=offset_maps(run, outputs),
        magnitude_maps=_magnitude_maps(run, outputs),
        timing_tables=timing_tables(run),
        workload_details=workload_details(run),
        script_data=_script_data(run),
        details=details,
        growth_charts=charts.growth_charts(run),
        terms_charts=charts.terms_charts(run),
        rival_growth_charts=charts.rival_growth_charts(run),
        anchors={detail.result.target: f"path-{i}" for i, detail in enumerate(details, 1)},
        narrow_misses=partial(overview.narrow_misses, run),
        is_counted=is_counted,
        cases_with_verdict=overview.cases_with_verdict,
        rule=Rule(),
        COUNTED_RANGES=COUNTED_RANGES,
        FAULTS=FAULTS,
        BIN_LABELS=BIN_LABELS,
        PERCENTILES=PERCENTILES,
    )


def _script_data(run: RunData) -> dict[str, str]:
    """By finding, the .npz that its script reads, in base64."""
    files = {f.id: run.attachments.get(f.data_file) for f in run.findings}
    return {name: b64encode(content).decode() for name, content in files.items() if content}


def _magnitude_maps(run: RunData, outputs: Sequence[str]) -> dict[str, dict[str, HeatMap]]:
    """The maps over magnitude: by dtype, since each has its own range, and then by output."""
    maps = {}
    for dtype in run.plan.dtypes:
        rows = {target: group for target, group in run.by_target.items() if target.dtype == dtype}
        maps[dtype] = {output: magnitude_map(rows, output) for output in outputs}
    return {dtype: own for dtype, own in maps.items() if own[EVERY_OUTPUT]}


def _series(runs: Sequence[RunData], names: Sequence[str]) -> dict[str, object]:
    history = trend.history(runs)
    facts = [
        {
            **overview.environment(run),
            "preset": run.plan.preset,
            "seed": str(run.plan.seed),
            "threads": str(run.plan.threads),
        }
        for run in runs
    ]
    keys = dict.fromkeys(key for own in facts for key in own)
    return {
        "runs": runs,
        "names": names or [""] * len(runs),
        "history": history,
        "differences": {
            key: row for key in keys if len(set(row := [own.get(key, "–") for own in facts])) > 1
        },
        "charts": charts.trend_charts(runs, list(history)),
        "causes": trend.causes(runs),
    }
