"""What the top of the report says."""

from typing import Any

from bnaudit.cases.recipe import RANGES
from bnaudit.report import causes, grades, stress
from bnaudit.report.answer import Answer
from bnaudit.report.cells import Cell
from bnaudit.results import Finding, Result, RunData
from bnaudit.results.plan import Workload
from bnaudit.wording import dimensions, joined

_MOST_SHAPES = 4  # that are spelled out, if they are all that there are
_SETTING = {"cpu": "{}", "gpu": "{}", "torch": "torch {}", "cudnn": "cuDNN {}", "miopen": "MIOpen {}"}


def first_screen(run: RunData) -> dict[str, Any]:
    """What the page and the notebook's display both lead with."""
    groups = causes.cause_groups(run)
    return {
        "run": run,
        "answer": Answer.of(run),
        "setting": setting(run),
        "causes": groups,
        "worst_causes": causes.worst_causes(groups),
        "idle": _idle(run),
        "figure": grades.figure,
        "failures": stress.failures,
        "layers_of": layers_of,
        "share_of_layers": share_of_layers,
        "Cell": Cell,
        "RANGES": RANGES,
        "GRADES_TITLE": grades.GRADES_TITLE,
        "GRADE_LEGEND": grades.GRADE_LEGEND,
        "STRESS_TITLE": stress.STRESS_TITLE,
        "CELL_LEGEND": stress.CELL_LEGEND,
        "SHARED_LEGEND": stress.SHARED_LEGEND,
    }


def share_of_layers(run: RunData) -> str:
    """Empty if every layer was taken."""
    taken = sum(min(len(workload.layers), workload.known_layers) for workload in run.plan.workloads)
    known = sum(workload.known_layers for workload in run.plan.workloads)
    return (
        f"The {run.plan.preset} preset takes {taken} of these networks' {known} layer shapes."
        if taken < known
        else ""
    )


def layers_of(workload: Workload) -> str:
    """Which layers were taken, and of how many."""
    if len(workload.layers) >= workload.known_layers > _MOST_SHAPES:
        batches = joined([f"{batch:,}" for batch in sorted({shape[0] for shape in workload.layers})])
        return f"all {workload.known_layers} shapes, at batch {batches}"
    shapes = joined([dimensions(shape) for shape in workload.layers])
    return shapes + (
        f" (of {workload.known_layers} shapes)" if len(workload.layers) < workload.known_layers else ""
    )


def cases_with_verdict(run: RunData, result: Result) -> int:
    """How many cases the verdict rests on. Beside `wrong`, a count of all failures would overstate it."""
    return sum(m.verdict == result.verdict for m in run.counted(result.target))


def narrow_misses(run: RunData, finding: Finding) -> bool:
    """Whether a usual unit test would miss the finding. A range that did not run has missed nothing."""
    narrow = next(r for r in run.results if r.target == finding.target).by_range.get("narrow")
    return "narrow" not in finding.ranges and bool(narrow and narrow.cases)


def environment(run: RunData) -> dict[str, str]:
    """Every recorded fact. One that differs between workers or paths has all its values."""
    values: dict[str, dict[str, None]] = {}
    for facts in (*run.environments.values(), *(path.libraries for path in run.paths)):
        for name, value in facts.items():
            values.setdefault(name, {})[str(value)] = None
    return {name: "; ".join(seen) for name, seen in values.items()}


def setting(run: RunData) -> list[str]:
    facts = environment(run)
    return [form.format(facts[name]) for name, form in _SETTING.items() if facts.get(name)]


def offered(run: RunData, result: Result) -> bool:
    return not run.path_info(result.path).why_not(result.dtype, result.params)


def _idle(run: RunData) -> dict[tuple[str, str], list[str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for path in run.paths:
        own = [result for result in run.results if result.path == path.name]
        # What a path never offered needs no excuse, unless that is all it was asked for.
        own = [result for result in own if offered(run, result)] or own
        idle = [result for result in own if not any(tally.cases for tally in result.by_range.values())]
        for key in dict.fromkeys((result.verdict, result.reason) for result in idle):
            alike = [str(result.target) for result in idle if (result.verdict, result.reason) == key]
            groups.setdefault(key, []).extend([path.name] if len(alike) == len(own) else alike)
    return groups
