"""A whole sweep: what was asked, what ran, and what came of it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from bnaudit.errors import InputError, unknown
from bnaudit.formats import FORMATS
from bnaudit.ops import BATCH_NORM, OPS
from bnaudit.recipe import COUNTED_RANGES, DENSE_LAYOUTS, LAYOUTS, MODES, PARAMS, RANGES, RANKS, Recipe
from bnaudit.results.analysis import Finding, SafeLimits, SpotCheck
from bnaudit.results.measurement import Measurement, Target, Threads
from bnaudit.results.root_causes import RootCause
from bnaudit.results.strictness import Objection, Strictness, outcome_of
from bnaudit.results.summary import Result, grouped
from bnaudit.results.workloads import Workload, WorkloadResult, results_of
from bnaudit.wording import joined

PRESET_NAMES = ("quick", "default", "deep")
Environment = dict[str, str]
KERNEL_PREFIX = "kernel."  # of the paths that users give as kernels


@dataclass(frozen=True)
class PathInfo:
    """What a path declares, and whether it can run here: all that other processes need of it."""

    name: str
    source: str = ""  # the FILE.py:NAME or MODULE:NAME of a user's kernel
    summary: str = ""
    dtypes: tuple[str, ...] = tuple(FORMATS)
    params: tuple[str, ...] = PARAMS
    layouts: tuple[str, ...] = LAYOUTS
    modes: tuple[str, ...] = tuple(MODES)
    ranks: tuple[int, ...] = RANKS
    requires: tuple[str, ...] = ()  # of OPTIONAL_TENSORS
    usual_rank: int = 4  # that it gets the cases of its op's usual rank in, if it takes none of those
    most_elements: int | None = None  # that an interpreter can afford
    misfit: str = ""  # why its first calls failed and what would mend that. It then gets no other
    device: str = "cpu"
    accelerated: bool = False
    fused: bool = False
    backward: bool = True
    may_decline: bool = False
    compiles: bool = False
    conventions: dict[str, bool] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # the reason, by dtype
    libraries: Environment = field(default_factory=dict)
    script: str = ""  # see bnaudit.paths.base.KernelPath
    script_arrays: str = "torch"
    ordinary_script: str = ""
    backend: str = ""
    source_digest: str = ""  # of the file that holds a user's kernel
    modules: dict[str, str] = field(
        default_factory=dict
    )  # digests by file, of the user's code that it loaded
    op: str = BATCH_NORM

    @property
    def is_kernel(self) -> bool:
        """Whether the user gave it as a kernel, and not by a registered name."""
        return self.name.startswith(KERNEL_PREFIX)

    def why_not(self, dtype: str, params: str) -> str:
        """Why the path, by its own declaration, does not take this dtype and params; empty if it does."""
        if dtype not in self.dtypes:
            return f"it does not take {dtype} data"
        if dtype != "fp32" and params not in self.params:
            return f"it does not take {params} parameters"
        return ""

    def rules_out(self, recipe: Recipe) -> str:
        """Why the path, by its own declaration, does not take this case; empty if it does."""
        if why := self.why_not(recipe.dtype, recipe.params):
            return why
        if recipe.layout not in self.layouts:
            return f"it does not take {recipe.layout} tensors"
        return self.rules_out_call(recipe)

    def rules_out_call(self, recipe: Recipe) -> str:
        """The same, whatever the case's dtypes and layout."""
        limits = self.call_limits
        if not limits:
            return ""
        broken = {
            "modes": recipe.mode not in self.modes,
            "ranks": len(recipe.shape) not in self.ranks,
            "requires": not set(self.requires).isdisjoint(recipe.absent),
            "most_elements": recipe.elements > (self.most_elements or recipe.elements),
        }
        return next((words for name, words in limits.items() if broken[name]), "")

    @property
    def call_limits(self) -> dict[str, str]:
        """In words, by the field that declares each."""
        limits = {}
        if len(self.modes) < len(MODES):
            limits["modes"] = f"it takes only {MODES[self.modes[0]]} calls"
        if self.ranks != RANKS:
            limits["ranks"] = f"it takes only rank {joined([str(rank) for rank in self.ranks], 'or')}"
        if self.requires:
            limits["requires"] = f"it needs {joined(self.requires).replace('_', ' ')}"
        if self.most_elements:
            limits["most_elements"] = f"it is interpreted, on at most {self.most_elements:,} elements"
        return limits

    def accepts(self, recipe: Recipe) -> bool:
        return recipe.dtype not in self.unavailable and not self.rules_out(recipe)

    def in_its_rank(self, recipe: Recipe, plan: "Plan") -> Recipe:
        """A case of the stress test as this path gets it. Shapes that the user chose stay as they are."""
        return recipe if plan.shapes or plan.like else recipe.in_rank(self.usual_rank)


@dataclass(frozen=True)
class Plan:
    """The choices that decide which cases a sweep measures. Shards of one sweep have equal plans."""

    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16")
    params: tuple[str, ...] = PARAMS
    ranges: tuple[str, ...] = RANGES
    layouts: tuple[str, ...] = LAYOUTS
    preset: str = "default"
    seed: int = 0
    threads: Threads = 1
    shapes: tuple[tuple[int, ...], ...] = ()
    like: str = ""  # a digest of the cases, where they were taken from another run
    pins_threads: bool = False  # the user named the count, so no case may choose another
    workloads: tuple[Workload, ...] = ()
    named: tuple[str, ...] = field(default=(), compare=False)  # the fields above that the user chose
    op: str = BATCH_NORM
    groups: int = 0  # of a group norm, on the user's shapes; 0 for as many of 32 as divide the channels

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("dtype", self.dtypes, FORMATS),
            ("params", self.params, PARAMS),
            ("range", self.ranges, RANGES),
            ("layout", self.layouts, LAYOUTS),
            ("preset", [self.preset], PRESET_NAMES),
            ("op", [self.op], OPS),
        ):
            if not given:
                raise InputError(f"no {kind} is chosen")
            for name in given:
                if name not in known:
                    raise unknown(kind, name, known)
        for shape in (*self.shapes, *(shape for workload in self.workloads for shape in workload.layers)):
            Recipe(shape=shape)
        if self.groups and (self.op != "group_norm" or not self.shapes):
            raise InputError("the number of groups is for group_norm on a shape of your own")
        for shape in self.shapes:
            Recipe(shape=shape, op=self.op, groups=self.groups or 1)
            if self.op == "instance_norm" and len(shape) < 3:
                raise InputError(f"an instance norm needs (N, C, ...), and the shape {shape} has no image")

    def params_for(self, dtype: str) -> tuple[str, ...]:
        """The kinds of parameters for a dtype. For fp32 the two are one, and fp64 has only cast ones."""
        if dtype == "fp64":
            return tuple(p for p in self.params if p == "cast")
        return self.params[:1] if dtype == "fp32" else self.params

    def with_its_threads(self, recipe: Recipe) -> Recipe:
        """The recipe, without a thread count of its own if the user named one for every call."""
        return recipe.but(threads=0) if self.pins_threads and recipe.threads else recipe

    def workload_layouts(self, path: PathInfo) -> list[str]:
        """A network's tensors are dense, so other strides are only for a path with no dense layout."""
        layouts = [name for name in LAYOUTS if name in self.layouts and name in path.layouts]
        return [name for name in layouts if name in DENSE_LAYOUTS] or layouts

    def targets(self, path: PathInfo) -> list[Target]:
        return [
            Target(path.name, dtype, params) for dtype in self.dtypes for params in self.params_for(dtype)
        ]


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
        if path.misfit:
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
        return tuple(results_of(self))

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

    @cached_property
    def _every_objection(self) -> list[Objection]:
        named = self.plan.named
        usual = Strictness.of(range=self.plan.ranges if "ranges" in named else None)
        return (self.strictness or usual).objections(self)

    @property
    def objections(self) -> list[Objection]:
        """Why it does not pass. Beside a user's kernel, built-in paths count only under --strict."""
        if self.strictness or not self.has_kernel:
            return self._every_objection
        kernels = [path.name for path in self.paths if path.is_kernel]
        found = [each for each in self._every_objection if not each.about or each.about[0] in kernels]
        for name in (name for name in kernels if not any(each.about[:1] in ((), (name,)) for each in found)):
            own = [result for result in self.results if result.path == name]
            if not any(result.by_range for result in own):
                found.append(Objection("inconclusive", f"{name}: nothing measured: {own[0].reason}", (name,)))
        return found

    @property
    def outcome(self) -> str:
        return outcome_of(self.objections)

    def outcome_of(self, result: Result) -> str:
        outcome = outcome_of(each for each in self._every_objection if each.concerns(result.target))
        is_measured = any(tally.cases for tally in result.by_range.values())
        return "inconclusive" if outcome == "pass" and not is_measured else outcome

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

    def touching(self, measurements: Sequence[Measurement]) -> list[RootCause]:
        """The root causes that show in any of these cases."""
        return [root for root in self.root_causes if any(map(root.shows_in, measurements))]

    def summary(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        rows = {
            "results": [result.to_json() | {"outcome": self.outcome_of(result)} for result in self.results],
            "workloads": [
                {**result.to_json(), "root_causes": [root.id for root in self.touching(result.measurements)]}
                for result in self.workloads
            ],
            "root_causes": [root.summary() for root in self.root_causes],
            "findings": [finding.summary() for finding in self.findings],
            "limits": [asdict(limits) for limits in self.limits],
        }
        return {
            "outcome": self.outcome,
            "complete": self.whole,
            "op": self.plan.op,
            **{name: [row | {"op": self.plan.op} for row in own] for name, own in rows.items()},
            "spot_check": asdict(self.spot_check),
            "environments": list(self.environments.values()),
            "remarks": list(self.remarks),
            "seconds": self.seconds,
        }
