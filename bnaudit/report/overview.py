"""What the top of the report says."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bnaudit.formats import FORMATS
from bnaudit.recipe import COUNTED_RANGES, PARAMS
from bnaudit.results import Finding, Result, RunData, Target
from bnaudit.results.severity import MEASURED_VERDICTS

_SETTING = {"cpu": "{}", "gpu": "{}", "torch": "torch {}", "cudnn": "cuDNN {}"}


@dataclass(frozen=True)
class Overview:
    columns: Sequence[Target]  # each dtype and params, under an empty path
    rows: dict[str, list[Result | None]]  # the paths that measured something
    idle: dict[tuple[str, str], list[str]]  # what measured nothing, by verdict and reason
    verdicts: dict[str, int]
    typical: dict[str, int]  # the verdicts on the typical range alone
    counted: Sequence[Finding]  # those seen outside the extreme range
    missed: Sequence[Finding]  # by the narrow range
    causes: Sequence[Sequence[Finding]]  # the most harmful first, each with all its findings
    setting: Sequence[str]  # the hardware and the main versions

    @classmethod
    def of(cls, run: RunData) -> "Overview":
        results = {result.target: result for result in run.results}
        active = dict.fromkeys(
            r.path for r in run.results if any(tally.cases for tally in r.by_range.values())
        )
        columns = sorted(
            {target._replace(path="") for target in run.targets},
            key=lambda t: (list(FORMATS).index(t.dtype), PARAMS.index(t.params)),
        )
        counted = [finding for finding in run.findings if is_counted(finding)]
        return cls(
            columns,
            {path: [results.get(column._replace(path=path)) for column in columns] for path in active},
            _idle(run),
            _tally(r.verdict for r in run.results),
            _tally(r.by_range["typical"].verdict for r in run.results if "typical" in r.by_range),
            counted,
            [finding for finding in counted if narrow_misses(run, finding)],
            list(by_title(counted).values()),
            setting(run),
        )


def _tally(verdicts: Iterable[str]) -> dict[str, int]:
    seen = Counter(verdicts)
    return {verdict: seen[verdict] for verdict in MEASURED_VERDICTS if seen[verdict]}


def cases_with_verdict(run: RunData, result: Result) -> int:
    """How many cases the verdict rests on. Beside `wrong`, a count of all failures would overstate it."""
    own = run.by_target[result.target]
    return sum(m.verdict == result.verdict and m.recipe.range in COUNTED_RANGES for m in own)


def is_counted(finding: Finding) -> bool:
    return any(name in COUNTED_RANGES for name in finding.ranges)


def narrow_misses(run: RunData, finding: Finding) -> bool:
    """Whether a usual unit test would miss the finding. A range that did not run has missed nothing."""
    narrow = next(r for r in run.results if r.target == finding.target).by_range.get("narrow")
    return "narrow" not in finding.ranges and bool(narrow and narrow.cases)


def by_title(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.title, []).append(finding)
    return groups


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
