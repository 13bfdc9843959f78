"""The kernel or path that a gate is about, ready to run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bnaudit.cases.recipe import Recipe
from bnaudit.conclusion.defects import Defect
from bnaudit.engine.first_calls import FirstCalls, first_calls
from bnaudit.engine.stages import RunBuilder
from bnaudit.errors import InputError
from bnaudit.executor import Call, Job, Supervisor, open_executor
from bnaudit.gate.compare.comparison import Comparison, defects_behind, merged
from bnaudit.inputs.grid import grid
from bnaudit.paths import matching
from bnaudit.paths.base import KernelPath
from bnaudit.paths.user import given_kernel
from bnaudit.results import PathInfo, Plan, RunData
from bnaudit.results.case_errors import CaseErrors
from bnaudit.results.plan import Environment
from bnaudit.results.regression import WORSE
from bnaudit.system.progress import Progress


def is_glob(kernel: object) -> bool:
    return isinstance(kernel, str) and ":" not in kernel and not set(kernel).isdisjoint("*?[")


def named(
    kernel: Any, interpret: bool = False, op: str = "", reference: Any = None, example: Any = None
) -> Sequence[str | KernelPath]:
    """What to give the executor for a callable, a path's name or glob, FILE.py:NAME or MODULE:NAME."""
    is_built_in = isinstance(kernel, str) and ":" not in kernel and not interpret
    if is_built_in and (reference is not None or example is not None):
        raise InputError(f"a reference and an example are for a kernel of your own, and not for {kernel}")
    return matching([kernel], op) if is_built_in else [given_kernel(kernel, interpret, reference, example)]


@dataclass(frozen=True)
class GatedPath:
    info: PathInfo
    executor: Supervisor

    def entries(self, recipes: Sequence[Recipe], threads: int) -> dict[Recipe, CaseErrors]:
        """Measure the recipes. One is absent if the path kept killing its workers before its turn."""
        calls = tuple(Call(self.info.name, recipe) for recipe in recipes if self.info.accepts(recipe))
        entries = {m.recipe: CaseErrors.of(m) for m in self.executor.measure(Job(calls, threads))}
        return entries | {r: CaseErrors.undeclared(self.info, r) for r in recipes if not self.info.accepts(r)}

    def defects(self, comparison: Comparison, plan: Plan) -> tuple[Defect, ...]:
        """The causes of the cases that got worse."""
        recipes = [changes[0].recipe for changes in comparison.cases(WORSE)]
        calls = tuple(Call(self.info.name, recipe) for recipe in recipes if self.info.accepts(recipe))
        worse = comparison.worse_parts(self.executor.measure(Job(calls, plan.threads)))
        run = RunData(plan, (self.info,), tuple(plan.targets(self.info)), tuple(worse))
        builder = RunBuilder(run, self.executor, None, Progress())
        builder.diagnose()
        return defects_behind(builder.run, worse)

    def first_calls(self, plan: Plan) -> FirstCalls:
        return first_calls(self.executor, self.info, plan, grid(plan) if self.info.is_kernel else ())

    @property
    def environment(self) -> Environment:
        facts = merged(self.executor.environments.values())
        facts.pop("cores", None)  # the thread count is pinned, so it would only clutter diffs
        return facts


@contextmanager
def open_gated(path: str | KernelPath, dtypes: Sequence[str], op: str = "") -> Iterator[GatedPath]:
    with open_executor([path]) as executor:
        yield GatedPath(executor.describe(dtypes, op)[0], executor)
