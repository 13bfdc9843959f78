"""What a user asks of a sweep, checked before any work starts."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from bnaudit import paths as registry
from bnaudit.cases.recipe import CALL_AXES, LAYOUTS, MODES, MOST_THREADS, PARAMS, RANGES, Recipe
from bnaudit.errors import DEFAULT_TIMEOUT, InputError, choose, listed
from bnaudit.floats.formats import parse_dtypes
from bnaudit.inputs.grid import GridPoint
from bnaudit.inputs.workloads import NETWORKS, networks_for, planned
from bnaudit.norms.ops import BATCH_NORM, parse_op
from bnaudit.paths.base import KernelPath
from bnaudit.paths.user import given_kernel
from bnaudit.results import Measurement, Plan, RunData
from bnaudit.results.plan import Workload
from bnaudit.results.strictness import Strictness
from bnaudit.results.tally import grouped
from bnaudit.store.watches import watched_shapes

NAMEABLE = ("dtypes", "params", "ranges", "layouts")  # choices that a gate must cover, if the user made them
NO_WORKLOAD = "none"


@dataclass(frozen=True, kw_only=True)
class SweepRequest:
    """A sweep's options. None leaves a choice to the run that is resumed or imitated, or to the default."""

    op: object = None
    groups: int | None = None
    dtype: object = None
    path: object = None
    kernel: Any = None
    interpret: bool = False
    reference: Any = None
    example: Any = None
    params: object = None
    range: object = None
    layout: object = None
    shape: Any = None
    workload: object = None
    every_layer: bool = False
    time: bool = False
    preset: str | None = None
    seed: int | None = None
    threads: int | None = None
    like: Path | None = None
    out: Path | None = None
    overwrite: bool = False
    resume: bool = False
    shard: str | None = None
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    scheduler: str = ""
    command: str = ""
    strictness: Strictness | None = None

    def __post_init__(self) -> None:
        for name in ("threads", "jobs"):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_THREADS):
                raise InputError(f"{name} must be a whole number from 1 to {MOST_THREADS}, not {count!r}")
        if self.groups is not None and not (isinstance(self.groups, int) and self.groups >= 1):
            raise InputError(
                f"the number of groups must be a whole number of at least 1, not {self.groups!r}"
            )
        if self.groups and not self.op:
            object.__setattr__(self, "op", "group_norm")
        if self.seed is not None and not isinstance(self.seed, int):
            raise InputError(f"the seed must be a whole number, not {self.seed!r}")
        if not 0 < self.timeout < math.inf:
            raise InputError(f"the timeout must be a positive number of seconds, not {self.timeout}")
        if self.resume and (self.overwrite or not self.out):
            raise InputError("--resume needs --out, and cannot go with --overwrite")
        if self.like and (self.shape or self.preset or self.seed is not None):
            raise InputError(
                "--like takes its cases from the run, so it cannot go with --shape, --preset or --seed"
            )

    def plan(self, basis: Plan | None = None) -> Plan:
        chosen: dict[str, Any] = {
            "op": parse_op(self.op),
            "groups": self.groups,
            "dtypes": parse_dtypes(self.dtype),
            "params": self.params and choose("params", self.params, PARAMS),
            "ranges": self.range and choose("range", self.range, RANGES),
            "layouts": self.layout and choose("layout", self.layout, LAYOUTS),
            "preset": self.preset and self.preset.lower(),
            "shapes": parse_shapes(self.shape),
            "threads": self.threads,
            "timed": self.time,
        }
        chosen = {key: value for key, value in chosen.items() if value}
        if self.like and basis and chosen.get("op", basis.op) != basis.op:
            raise InputError(f"{self.like} is a run of {basis.op}, so --like cannot go with another --op")
        plan = (basis or Plan()).but(**chosen)
        if not (self.resume and basis):  # which goes on as it began, whatever options are given again
            pins_threads = plan.pins_threads or "threads" in chosen
            named = (name for name in (*NAMEABLE, "workloads", "op") if name in chosen or name in plan.named)
            plan = plan.but(pins_threads=pins_threads, named=tuple(named))
        if not any(plan.params_for(dtype) for dtype in plan.dtypes):
            raise InputError("fp64 data has only cast parameters; leave out --params fp32")
        return plan if self.seed is None else plan.but(seed=self.seed)

    def with_workloads(self, plan: Plan, *, is_inherited: bool) -> Plan:
        """The plan with the workloads that were named; or else those of its basis, or the usual ones."""
        plan = self._with_workloads(plan, is_inherited)
        if self.every_layer and not any(workload.name in NETWORKS for workload in plan.workloads):
            raise InputError(
                "--every-layer is for a network's layers, and this sweep has none; name a --workload"
            )
        return plan

    def _with_workloads(self, plan: Plan, is_inherited: bool) -> Plan:
        depth = "deep" if self.every_layer else plan.preset
        if not self.workload:
            usual = planned(() if plan.shapes else networks_for(plan.op), depth, plan.shapes)
            if is_inherited and self.every_layer:
                usual = planned([w.name for w in plan.workloads if w.name in NETWORKS], depth, plan.shapes)
            workloads = plan.workloads if is_inherited and not self.every_layer else usual
            return plan.but(workloads=workloads if "typical" in plan.ranges else ())
        given = listed(self.workload)
        files = [Path(name).expanduser() for name in given if _is_a_watch(name)]
        others = [name for name in given if not _is_a_watch(name)]
        names = choose("workload", others, (*NETWORKS, NO_WORKLOAD)) if others else ()
        for name in (name for name in names if name not in (*networks_for(plan.op), NO_WORKLOAD)):
            raise InputError(f"the workload {name} is for --op {' or '.join(NETWORKS[name].ops)}")
        if NO_WORKLOAD in names:
            if len(names) > 1 or files:
                raise InputError(f"the workload {NO_WORKLOAD} cannot go with others")
            return plan.but(workloads=(), named=tuple(n for n in plan.named if n != "workloads"))
        if "typical" not in plan.ranges:
            raise InputError("workloads have typical values, so --range must include typical")
        named = (*(n for n in plan.named if n != "workloads"), "workloads")
        return plan.but(
            workloads=(*_watched(files, plan.op), *planned(names, depth, plan.shapes)), named=named
        )

    def paths(self, basis: RunData | None = None) -> list[str | KernelPath]:
        """Registered names and kernels' sources, and objects for the kernels that were given as such."""
        given = self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]
        kernels = [
            given_kernel(k, self.interpret, self.reference, self.example) for k in given if k is not None
        ]
        if (self.reference is not None or self.example is not None) and (self.path or not kernels):
            raise InputError(
                "a reference and an example are for a kernel of your own; give that, and no path"
            )
        if self.interpret and not kernels and (self.path or basis is None or not self.resume):
            raise InputError("--interpret is for a Triton kernel of your own; name it with --kernel")
        if kernels or self.path or basis is None:
            op = parse_op(self.op) or (basis.plan.op if basis else BATCH_NORM)
            built_in = registry.matching(listed(self.path), op) if self.path or not kernels else []
            return [*(path.name for path in built_in), *kernels]
        for path in basis.paths:
            if not path.source and path.name not in registry.registered():
                raise InputError(f"the run's {path.name} cannot be found from here; give the kernel again")
        return [path.source or path.name for path in basis.paths]

    def chosen_shard(self) -> tuple[int, int] | None:
        if self.shard is None:
            return None
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", self.shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"a shard is I/N with I from 1 to N, such as 2/8, not {self.shard!r}")
        return (int(match[1]), int(match[2])) if int(match[2]) > 1 else None


def _is_a_watch(name: str) -> bool:
    is_known = name.lower().replace("_", "-") in (*NETWORKS, NO_WORKLOAD)
    return not is_known and (name.endswith(".json") or Path(name).expanduser().is_dir())


def _watched(places: Sequence[Path], op: str) -> list[Workload]:
    """The shapes of watched runs. Any axes past the fifth are joined to it."""
    stored, workloads = [watched_shapes(place, op) for place in places], []
    for mode, name in (("train", "watched"), ("eval", "watched-eval")):
        shapes = [(*s[:4], math.prod(s[4:])) if s[5:] else s for each in stored for s in each.get(mode, ())]
        if layers := parse_shapes(shapes):
            summary = f"the shapes of a watched run, in {MODES[mode]}"
            workloads.append(Workload(name, summary, layers, len(layers), mode == "train"))
    return workloads


def parse_shapes(given: Any) -> tuple[tuple[int, ...], ...]:
    """One shape or several, each as sizes or as text such as 32,64,56,56 or 32x64x56x56."""
    if not given:
        return ()
    shapes = []
    for shape in given if isinstance(given, list | tuple) and not isinstance(given[0], int) else [given]:
        parts = re.split(r"[\s,x×]+", shape.strip("()[], ").lower()) if isinstance(shape, str) else shape
        try:
            shapes.append(Recipe(shape=tuple(int(size) for size in parts)).shape)
        except (TypeError, ValueError):
            raise InputError(
                f"a shape is 2 to 5 positive sizes, such as 32,64,56,56, not {shape!r}"
            ) from None
    return tuple(dict.fromkeys(shapes))


def cases_of(run: RunData, plan: Plan, *, timed: bool) -> list[Measurement]:
    """The timed or the other cases of a stored run, as far as the plan allows them."""

    def is_wanted(r: Recipe) -> bool:
        fits = r.dtype in plan.dtypes and r.range in plan.ranges and r.layout in plan.layouts
        return fits and r.params in plan.params_for(r.dtype)

    return [m for m in run.measurements if (m.stage == "timing") == timed and is_wanted(m.recipe)]


def points_of(run: RunData, plan: Plan) -> list[GridPoint]:
    """The cases of a stored run, to be measured again."""
    groups = grouped(cases_of(run, plan, timed=False), lambda m: m.recipe.values_only())
    points = [
        GridPoint(
            max(m.series for m in group),
            tuple(sorted({plan.with_its_threads(m.recipe) for m in group}, key=repr)),
        )
        for group in groups.values()
    ]
    return sorted(points, key=lambda point: (point.recipes[0].range == "extreme", repr(point.recipes[0])))


def cases_digest(points: Sequence[GridPoint]) -> str:
    """Name a set of cases. Fields that a stored run may lack count only where they are used."""

    def fields(recipe: Recipe) -> dict[str, Any]:
        unused = [
            name
            for name in (*CALL_AXES, "op", "groups", "omitted", "distinct")
            if name not in recipe.changed_fields()
        ]
        if recipe.op != BATCH_NORM:
            unused = [name for name in unused if name != "groups"]
        return {name: value for name, value in msgspec.to_builtins(recipe).items() if name not in unused}

    listed_points = [{"series": p.series, "recipes": [fields(r) for r in p.recipes]} for p in points]
    return hashlib.sha256(json.dumps(listed_points).encode()).hexdigest()[:16]
