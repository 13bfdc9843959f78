"""Gathers what the report's templates show."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from bnaudit.cases.recipe import RANGES
from bnaudit.conclusion import advice, phrases
from bnaudit.conclusion.bug_report import bug_report
from bnaudit.conclusion.path_names import title_of
from bnaudit.conclusion.record import Conclusion
from bnaudit.report import charts, trend
from bnaudit.report.cells import EVERY_OUTPUT, Cell, outputs_in
from bnaudit.report.detail import Detail
from bnaudit.report.maps import offset_maps
from bnaudit.report.page import render
from bnaudit.report.speed import timing_tables
from bnaudit.report.statistics import BIN_LABELS, PERCENTILES
from bnaudit.report.stepped_layers import step_tables
from bnaudit.results import RunData
from bnaudit.results.regression import Rule

_MOST_EMBEDDED_BYTES = 1_000_000  # of all the scripts' inputs together, so that the page stays small


def notebook_display(run: RunData) -> str:
    return render("notebook.html", run=run, conclusion=Conclusion.of(run), phrases=phrases, advice=advice)


def report_page(runs: Sequence[RunData], names: Sequence[str]) -> str:
    run = runs[-1]
    outputs = [EVERY_OUTPUT, *outputs_in(run.measurements)]
    details = [Detail.of(run, result) for result in run.results if run.by_target[result.target]]
    # Without --time, a stored run's calls on the CPU were timed too few times to tell paths apart.
    shows_times = run.plan.timed or any(run.path_info(d.result.path).accelerated for d in details)
    return render(
        "report.html",
        run=run,
        conclusion=Conclusion.of(run),
        phrases=phrases,
        advice=advice,
        title_of=title_of,
        series=_series(runs, names) if len(runs) > 1 else None,
        environment=environment(run),
        bug_reports={
            root.id: (Path(root.bug_report).name, bug_report(run, root)) for root in run.root_causes
        },
        script_data=_script_data(run),
        outputs=outputs,
        offset_maps=offset_maps(run, outputs),
        timing_tables=timing_tables(run) if shows_times else [],
        step_tables=list(step_tables(run)),
        details=details,
        growth_charts=charts.growth_charts(run),
        terms_charts=charts.terms_charts(run),
        anchors={detail.result.target: f"path-{i}" for i, detail in enumerate(details, 1)},
        rule=Rule(),
        Cell=Cell,
        HERE=Path(),
        RANGES=RANGES,
        BIN_LABELS=BIN_LABELS,
        PERCENTILES=PERCENTILES,
    )


def environment(run: RunData) -> dict[str, str]:
    """Every recorded fact. One that differs between workers or paths has all its values."""
    values: dict[str, dict[str, None]] = {}
    for facts in (*run.environments.values(), *(path.libraries for path in run.paths)):
        for name, value in facts.items():
            values.setdefault(name, {})[str(value)] = None
    return {name: "; ".join(seen) for name, seen in values.items()}


def _script_data(run: RunData) -> dict[str, str]:
    """By finding, the .npz that its script reads, in base64. The smallest are taken while there is room."""
    files = {f.id: content for f in run.findings if (content := run.attachments.get(f.data_file))}
    embedded, room = {}, _MOST_EMBEDDED_BYTES
    for name, content in sorted(files.items(), key=lambda item: len(item[1])):
        room -= len(content)
        if room >= 0:
            embedded[name] = b64encode(content).decode()
    return embedded


def _series(runs: Sequence[RunData], names: Sequence[str]) -> dict[str, object]:
    history = trend.history(runs)
    facts = [
        {
            **environment(run),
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
