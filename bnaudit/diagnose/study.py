"""All that is learnt of one implementation by further calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bnaudit.diagnose.filing import Diagnosis
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.limits import clear_of, safe_limits
from bnaudit.diagnose.triage import Triage
from bnaudit.diagnose.write_up import WriteUp
from bnaudit.executor import Executor
from bnaudit.results import Measurement, PathInfo, RunData, SafeLimits, Tally, Target
from bnaudit.results.summary import grouped


@dataclass(frozen=True)
class Conclusions:
    diagnoses: list[Diagnosis]
    limits: list[SafeLimits]
    measurements: list[Measurement]  # of those further calls, any that make a verdict worse


def implementations(run: RunData) -> list[list[PathInfo]]:
    """The paths that were measured, with those that run one function together."""
    measured = {m.path for m in run.measurements if not m.is_declined}
    return list(grouped((p for p in run.paths if p.name in measured), lambda p: p.backend or p.name).values())


def _worse(run: RunData, failures: Sequence[Measurement], known: Sequence[Measurement]) -> list[Measurement]:
    """For each verdict that does not yet show it, the worst failure among the inputs that the user chose."""
    plan, before = run.plan, grouped(known, lambda m: m.target)
    chosen = (
        m
        for m in failures
        if m.target in before
        and m.recipe.range in plan.ranges
        and m.recipe.layout in plan.layouts
        and m.recipe.shape in (plan.shapes or [m.recipe.shape])
    )
    worst = (Tally.of(group).worst for group in grouped(chosen, lambda m: m.target).values())
    return [
        m for m in worst if m and m.severity_in().rank > max(k.severity_in().rank for k in before[m.target])
    ]


@np.errstate(all="ignore")  # a faulty kernel's outputs may be anything
def study(
    executor: Executor, run: RunData, paths: Sequence[PathInfo], with_limits: Collection[Target]
) -> Conclusions:
    targets = [target for path in paths for target in run.plan.targets(path) if run.by_target[target]]
    known = [m for target in targets for m in run.counted(target)]
    varies = any(not m.repeatable or m.fault == "second_call" for m in known)
    alone = {path.name: Lab(executor, [path], run.plan, twice=varies) for path in paths}
    labs: dict[str, Lab] = {}
    for group in grouped(paths, lambda path: path.fused).values():
        labs |= dict.fromkeys((path.name for path in group), Lab(executor, group, run.plan, twice=varies))

    def failures() -> list[Measurement]:
        return [m for lab in dict.fromkeys((*alone.values(), *labs.values())) for m in lab.failures()]

    # The limits come first, since a failure on the way to them needs a cause like any other.
    alive = (t for t in targets if t in with_limits and any(m.outputs for m in run.by_target[t]))
    limits = [safe_limits(alone[target.path], target) for target in alive]
    added = _worse(run, failures(), known)
    triage = Triage(labs, [*known, *added])
    filed = triage.run()
    if later := _worse(run, failures(), [*known, *added]):
        triage.add(later)
        added, filed = [*added, *later], triage.run()
    diagnoses = WriteUp(labs, filed).diagnoses()
    failing = grouped((*(m for m in known if m.exceeds()), *failures()), lambda m: m.target)
    limits = [clear_of(alone[own.path], own, failing.get(own.target, [])) for own in limits]
    return Conclusions(diagnoses, limits, [*added, *_worse(run, failures(), [*known, *added])])
