"""Root causes as the terminal, the page and the notebook show them."""

from dataclasses import dataclass

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.results import Finding, RootCause, RunData
from bnaudit.results.root_causes import KINDS, NONE_FOUND, STAGE_NAMES
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import OWN
from bnaudit.wording import dimensions, joined


def is_counted(finding: Finding) -> bool:
    return any(name in COUNTED_RANGES for name in finding.ranges)


@dataclass(frozen=True)
class CauseGroup:
    """A root cause with its findings. Where a run has no root causes, the findings that share a title."""

    root: RootCause | None
    findings: list[Finding]  # the first holds the example
    touches: list[str]  # the workloads and the user's shapes that it shows in

    @property
    def id(self) -> str:
        return (self.root or self.findings[0]).id

    @property
    def title(self) -> str:
        return (self.root or self.findings[0]).title

    @property
    def cause(self) -> str:
        return (self.root or self.findings[0]).cause

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.harm)

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(finding.path for finding in self.findings))

    @property
    def nature(self) -> str:
        return f"A {KINDS[self.root.kind]} in {STAGE_NAMES[self.root.stage]}" if self.root else ""

    @property
    def workaround(self) -> str:
        way = self.root and self.root.tested_workaround
        return way.words if way else NONE_FOUND

    @property
    def reach(self) -> str:
        return f"It shows in {joined(self.touches)}." if self.touches else ""


def _touches(run: RunData, root: RootCause) -> list[str]:
    own = (m for target in run.targets for m in run.counted(target) if m.recipe.shape in run.plan.shapes)
    shapes = dict.fromkeys(dimensions(m.recipe.shape) for m in own if root.shows_in(m))
    names = (w.name for w in run.workloads if w.name != OWN and any(map(root.shows_in, w.measurements)))
    return [*shapes, *dict.fromkeys(names)]


def cause_groups(run: RunData) -> list[CauseGroup]:
    """The most harmful first."""
    groups = [CauseGroup(root, run.findings_of(root), _touches(run, root)) for root in run.root_causes]
    loose = (f for f in run.findings if not any(f.id in root.findings for root in run.root_causes))
    return [*groups, *(CauseGroup(None, own, []) for own in grouped(loose, lambda f: f.title).values())]


def worst_causes(groups: list[CauseGroup]) -> list[CauseGroup]:
    return [group for group in groups if any(map(is_counted, group.findings))]
