"""All that is learnt of one implementation by further calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bnaudit.diagnose.filing import Diagnosis
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.limits import clear_of, safe_limits
from bnaudit.diagnose.misfit import of_misfit
from bnaudit.diagnose.triage import Triage
from bnaudit.diagnose.write_up import WriteUp
from bnaudit.executor import Executor
from bnaudit.results import Measurement, PathInfo, RunData, SafeLimits, Tally, Target
from bnaudit.results.summary import grouped

_STRAYS = 8  # of the failures that meet no known conditions, the worst so many are looked into


@dataclass(frozen=True)
class Conclusions:
    diagnoses: list[Diagnosis]
    limits: list[SafeLimits]
    measurements: list[Measurement]  # of those further calls, any that make a verdict worse


def implementations(run: RunData) -> list[list[PathInfo]]:
    """The paths that were measured, with those that run one function together."""
    measured = {m.path for m in run.measurements if not m.is_declined}
    return list(grouped((p for p in run.paths if p.name in measured), lambda p: p.backend or p.name).values())


def _is_chosen(run: RunData, m: Measurement) -> bool:
    """Whether the user's choices take this case in."""
    plan, recipe = run.plan, m.recipe
    is_drawn = recipe.range in plan.ranges and recipe.layout in plan.layouts
    return is_drawn and bool(run.by_target.get(m.target)) and recipe.shape in (plan.shapes or [recipe.shape])


def _worse(failures: Sequence[Measurement], known: Sequence[Measurement]) -> list[Measurement]:
    """For each verdict that does not yet show it, the worst of these."""
    before = grouped(known, lambda m: m.target)
    worst = (Tally.of(group).worst for group in grouped(failures, lambda m: m.target).values())
    ranks = {target: max(m.severity_in().rank for m in group) for target, group in before.items()}
    return [m for m in worst if m and m.severity_in().rank > ranks.get(m.target, -1)]


@np.errstate(all="ignore")  # a faulty kernel's outputs may be anything
def study(
    executor: Executor, run: RunData, paths: Sequence[PathInfo], with_limits: Collection[Target]
) -> Conclusions:
    targets = [target for path in paths for target in run.plan.targets(path) if run.by_target[target]]
    known = [m for target in targets for m in run.counted(target)]
    if paths[0].misfit:
        return Conclusions([of_misfit(Lab(executor, paths, run.plan), known)] if known else [], [], [])
    varies = any(not m.repeatable or m.fault == "second_call" for m in known)
    alone = {path.name: Lab(executor, [path], run.plan, twice=varies) for path in paths}
    labs: dict[str, Lab] = {}
    for group in grouped(paths, lambda path: path.fused).values():
        labs |= dict.fromkeys((path.name for path in group), Lab(executor, group, run.plan, twice=varies))

    def failures() -> list[Measurement]:
        return [m for lab in dict.fromkeys((*alone.values(), *labs.values())) for m in lab.failures()]

    def chosen() -> list[Measurement]:
        return [m for m in failures() if _is_chosen(run, m)]

    # The limits come first, since a failure on the way to them needs a cause like any other.
    alive = (t for t in targets if t in with_limits and any(m.outputs for m in run.by_target[t]))
    limits = [safe_limits(alone[target.path], target) for target in alive]
    added = _worse(chosen(), known)
    triage = Triage(labs, [*known, *added])
    filed = triage.run()
    # The experiments may have met another defect, which the contract must not leave out.
    strays = sorted(filter(triage.is_stray, chosen()), key=lambda m: m.severity_in(), reverse=True)
    if later := list({id(m): m for m in (*_worse(chosen(), [*known, *added]), *strays[:_STRAYS])}.values()):
        triage.add(later)
        added, filed = [*added, *later], triage.run()
    diagnoses = WriteUp(labs, filed).diagnoses()
    failing = grouped((*(m for m in known if m.exceeds()), *failures()), lambda m: m.target)
    limits = [clear_of(alone[own.path], own, failing.get(own.target, [])) for own in limits]
    return Conclusions(diagnoses, limits, [*added, *_worse(chosen(), [*known, *added])])
