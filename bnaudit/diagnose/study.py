"""All that is learnt of one path, dtype and params by further calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from bnaudit.diagnose import Diagnosis
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.limits import clear_of, safe_limits
from bnaudit.diagnose.triage import findings_of
from bnaudit.recipe import COUNTED_RANGES
from bnaudit.results import Measurement, SafeLimits, Tally, Target


@dataclass(frozen=True)
class Conclusions:
    diagnoses: list[Diagnosis]
    limits: SafeLimits | None
    measurements: list[Measurement]  # of those further calls, any that make the verdict worse


def _worse_than(lab: Lab, known: Sequence[Measurement]) -> list[Measurement]:
    """The lab's worst failure among the inputs that the user chose, if the verdict does not yet show it."""
    plan = lab.plan
    chosen = [
        m
        for m in lab.failures()
        if m.recipe.range in plan.ranges
        and m.recipe.layout in plan.layouts
        and m.recipe.shape in (plan.shapes or [m.recipe.shape])
    ]
    worst, before = Tally.of(chosen).worst, max((m.severity_in().rank for m in known), default=-1)
    return [worst] if worst and worst.severity_in().rank > before else []


def study(lab: Lab, target: Target, measurements: Sequence[Measurement], *, with_limits: bool) -> Conclusions:
    counted = [m for m in measurements if m.recipe.range in COUNTED_RANGES]
    # The limits come first, since a failure on the way to them needs a cause like any other.
    limits = safe_limits(lab, target) if with_limits else None
    added = _worse_than(lab, counted)
    diagnoses = findings_of(lab, [*counted, *added])
    if limits:
        limits = clear_of(lab, limits, [*(m for m in counted if m.exceeds()), *lab.failures()])
    return Conclusions(diagnoses, limits, [*added, *_worse_than(lab, [*counted, *added])])
