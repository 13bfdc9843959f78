"""A whole sweep: what was asked, what ran, and what came of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from bnaudit.cases.recipe import COUNTED_RANGES, PARAMS
from bnaudit.errors import unknown
from bnaudit.floats.formats import FORMATS
from bnaudit.results.findings import Finding, SafeLimits, SpotCheck
from bnaudit.results.measurement import Measurement, Target
from bnaudit.results.plan import Environment, PathInfo, Plan
from bnaudit.results.root_causes import RootCause
from bnaudit.results.strictness import Strictness
from bnaudit.results.tally import Result, grouped
from bnaudit.results.workloads import Grading, WorkloadResult, graded_layers


@dataclass(frozen=True)
class RunData:
    plan: Plan
    paths: tuple[PathInfo, ...]
    targets: tuple[Target, ...]
    measurements: tuple[Measurement, ...] = field(default=(), repr=False)
    environments: dict[str, Environment] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    root_causes: tuple[RootCause, ...] = ()  # a version 1 run has findings alone
    limits: tuple[SafeLimits, ...] = ()
    spot_check: SpotCheck = field(default_factory=SpotCheck)
    searched: int = 0  # examples that the search tried; only those that set a record are kept
    remarks: tuple[str, ...] = ()  # about the run as a whole, such as a path that was given up on
    complete: bool = False
    shard: tuple[int, int] | None = None  # (I, N), counted from 1
    command: str = ""
    created: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    strictness: Strictness | None = None  # of a sweep with --strict, which --resume keeps
    attachments: dict[str, bytes] = field(default_factory=dict, repr=False)  # what scripts read, by path
    timings_count: bool = True  # toward the verdicts; a version 1 run left them out

    @cached_property
    def by_target(self) -> dict[Target, list[Measurement]]:
        """The measurements behind each verdict."""
        counting = (m for m in self.measurements if self.timings_count or m.stage != "timing")
        groups = grouped(counting, lambda m: m.target)
        return {target: groups.get(target, []) for target in self.targets}

    def counted(self, target: Target) -> list[Measurement]:
        """Those of a target's measurements that count toward its verdict."""
        return [m for m in self.by_target[target] if m.recipe.range in COUNTED_RANGES]

    @cached_property
    def results(self) -> tuple[Result, ...]:
        return tuple(self._result(target, measurements) for target, measurements in self.by_target.items())

    def why_not(self, target: Target) -> str:
        """Why the path takes none of this target's cases, as far as is known beforehand; or else empty."""
        path = self.path_info(target.path)
        if why := path.why_not(target.dtype, target.params):
            return why
        if path.signature_mismatch:
            return "its first calls failed"
        has_layout = set(path.layouts) & set(self.plan.layouts)
        return "" if has_layout else f"it takes only {' and '.join(path.layouts)} tensors"

    def _result(self, target: Target, measurements: list[Measurement]) -> Result:
        path, why_none = self.path_info(target.path), self.why_not(target)
        if not why_none and not self.whole:
            why_none = "no case of this partial run reached it"
        return Result.of(target, measurements, path, self.plan, why_none)

    @cached_property
    def workloads(self) -> tuple[WorkloadResult, ...]:
        return tuple(_workload_results(self))

    @property
    def kinds(self) -> list[Target]:
        """Each dtype and params, in the order in which they are shown."""
        kinds = {target.kind for target in self.targets}
        return sorted(kinds, key=lambda kind: (list(FORMATS).index(kind.dtype), PARAMS.index(kind.params)))

    @property
    def whole(self) -> bool:
        """Whether it is finished, and not just one shard. No other run may pass a gate."""
        return self.complete and self.shard is None

    @property
    def has_kernel(self) -> bool:
        """Whether it audits a kernel of the user's, and is more than a survey of built-in paths."""
        return any(path.is_kernel for path in self.paths)

    def path_info(self, name: str) -> PathInfo:
        return next(path for path in self.paths if path.name == name)

    def findings_of(self, root: RootCause) -> list[Finding]:
        """Its findings. The first holds the example that its evidence and script speak of."""
        by_id = {finding.id: finding for finding in self.findings}
        return [by_id[name] for name in root.findings]

    def finding(self, name: str, *, worst: bool = False) -> Finding:
        """By its id, such as F1 or 1. The id of a root cause, such as R1, gives its example or its worst."""
        by_id = {finding.id: finding for finding in self.findings}
        for root in self.root_causes:
            own = self.findings_of(root)
            by_id[root.id] = max(own, key=lambda finding: finding.harm) if worst else own[0]
        if not (found := by_id.get(name.upper()) or by_id.get(f"F{name}")):
            raise unknown("finding", name, by_id)
        return found


def _workload_results(run: RunData) -> Iterator[WorkloadResult]:
    timed = [m for m in run.measurements if m.stage == "timing"]
    groups = grouped(timed, lambda m: (m.series, m.target, m.threads))
    counts = sorted({m.threads for m in timed}) or [run.plan.threads]
    why_missing = "see the run's remarks" if run.whole else "this is not the whole run"
    for workload in run.plan.workloads:
        for target in run.targets:
            path = run.path_info(target.path)
            layouts = run.plan.workload_layouts(path)
            why_not = path.unavailable.get(target.dtype) or run.why_not(target)
            for threads in counts if path.device == "cpu" else [run.plan.threads]:
                own = groups.get((workload.name, target, threads), [])
                by_layout = {"": Grading("not_run", reason=why_not)}
                if not why_not:
                    in_each = grouped(own, lambda m: m.recipe.layout)
                    by_layout = {
                        n: graded_layers(workload, path, in_each.get(n, []), why_missing) for n in layouts
                    }
                yield WorkloadResult(workload.name, *target, threads, by_layout, own)
