"""The executor that callers see: it routes calls, and gives up on paths that keep killing workers."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bnaudit.cases.calls import CALL_KINDS
from bnaudit.errors import InputError
from bnaudit.executor.base import Call, Executor, Job, Observation
from bnaudit.norms.ops import BATCH_NORM
from bnaudit.results import PathInfo, Plan, Target
from bnaudit.results.plan import Environment

DEATHS_ALLOWED = 3
_ALL = "its other cases"


class Supervisor(Executor):
    """Routes each call to the part that runs its path. Call `describe` first, where it learns which."""

    def __init__(self, parts: Sequence[Executor], slots: int) -> None:
        self.slots, self._parts = slots, parts
        self.environments: dict[str, Environment] = {}  # of everything observed so far
        self.modules: dict[str, dict[str, str]] = {}  # by path, as in PathInfo
        self.remarks: list[str] = []
        self._part_of: dict[str, Executor] = {}
        self._deaths: Counter[tuple[Target, str]] = Counter()
        self._lock = threading.Lock()

    def describe(self, dtypes: Sequence[str], op: str = "") -> list[PathInfo]:
        described = [(path, part) for part in self._parts for path in part.describe(dtypes, op)]
        for name, count in Counter(path.name for path, _ in described).items():
            if count > 1:
                raise InputError(f"two kernels are named {name}; rename one with @bnaudit.kernel(name=...)")
        self._part_of = {path.name: part for path, part in described}
        return [path for path, _ in described]

    def own_plan(self, plan: Plan) -> Plan:
        """With the op that its kernels declare, for a user who named none."""
        declared = {path.op: path for path in self.describe(()) if path.op != BATCH_NORM}
        if len(declared) > 1:
            raise InputError(f"a run audits one op, and these kernels compute {' and '.join(declared)}")
        return plan.for_kernel(*declared.values()) if declared else plan

    def observe(self, job: Job) -> list[Observation]:
        observations: list[Observation] = []
        for part in self._parts:
            calls = [call for call in job.calls if self._part_of[call.path] is part]
            while calls := [call for call in calls if not self._given_up(call, job.stage)]:
                seen = part.observe(replace(job, calls=tuple(calls)))
                if seen[-1].measurement.fatal:
                    self._count_death(calls[len(seen) - 1], job.stage)
                observations += seen
                calls = calls[len(seen) :]
        with self._lock:
            self.environments |= {
                o.measurement.environment: o.environment for o in observations if o.environment
            }
            for o in (o for o in observations if o.modules):
                self.modules[o.measurement.path] = o.modules | self.modules.get(o.measurement.path, {})
        return observations

    @staticmethod
    def _account(call: Call, stage: str) -> tuple[Target, str]:
        """Deaths on a special kind of case stop only that kind."""
        recipe, kind = call.recipe, _ALL
        if recipe.frozen and recipe.range != "extreme":  # a missing gradient is a null pointer
            kind = f"its other cases with no gradient for {recipe.frozen[0]}"
        elif recipe.range == "extreme" or stage == "diagnosis":
            kind = "its other cases outside the verdict"
        elif recipe.call_kinds:
            kind = f"its other cases with {CALL_KINDS[recipe.call_kinds[0]]}"
        elif recipe.storage.nonzero():  # a misaligned read kills a GPU's process
            kind = "its other cases at a storage offset"
        return Target(call.path, recipe.dtype, recipe.params), kind

    def _given_up(self, call: Call, stage: str) -> bool:
        if not self._deaths:
            return False
        target, kind = self._account(call, stage)
        with self._lock:
            return self._is_spent(target, _ALL) or self._is_spent(target, kind)

    def _is_spent(self, target: Target, kind: str) -> bool:
        # Once a path has used up its deaths, one more is enough to settle each further dtype.
        in_path = sum(
            n for (other, own), n in self._deaths.items() if other.path == target.path and own == kind
        )
        return self._deaths[target, kind] > 0 and in_path >= DEATHS_ALLOWED

    def _count_death(self, call: Call, stage: str) -> None:
        with self._lock:
            self._deaths[self._account(call, stage)] += 1
            for target, kind in list(self._deaths):
                remark = f"Gave up on {target} after repeated crashes, so {kind} were not run."
                if self._is_spent(target, kind) and remark not in self.remarks:
                    self.remarks.append(remark)

    def close(self) -> None:
        for part in self._parts:
            part.close()
