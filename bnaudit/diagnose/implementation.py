"""Diagnosing one implementation: the paths that run one function, in every dtype."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bnaudit.diagnose.assign_failures import assign, likeliest
from bnaudit.diagnose.choosing_conditions import Columns, columns
from bnaudit.diagnose.cluster_failures import Failure, clearest_first, cluster
from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.induce_conditions import challenge, induce, is_tested
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.nondeterminism import nondeterminism
from bnaudit.diagnose.prove_cause import confirm, prove, without_explained
from bnaudit.diagnose.symptom import CLEAR, Symptom
from bnaudit.diagnose.write_up.conventions import with_conventions_tried
from bnaudit.diagnose.write_up.merging import Diagnosis
from bnaudit.diagnose.write_up.root_cause import WriteUp
from bnaudit.diagnose.write_up.signature_mismatch import of_mismatch
from bnaudit.executor import Executor
from bnaudit.inputs import call_options, further_calls
from bnaudit.inputs.presets import PRESETS
from bnaudit.results import Measurement, PathInfo, Plan, RunData, Tally
from bnaudit.results.call_facts import facts_of
from bnaudit.results.tally import grouped
from bnaudit.system.progress import Progress
from bnaudit.wording import counted

_UNEXPLAINED = 8  # of the experiments' own failures that meet no known conditions, so many are looked into
_TIE_BREAKERS = 512  # of the run's cases, evenly spaced
_PROOFS_FOR_EACH_PATIENCE = 6  # bounds the work on a kernel whose every failure looks new


@dataclass(frozen=True)
class Diagnosed:
    diagnoses: list[Diagnosis]
    measurements: list[Measurement]  # of the experiments' calls, any that make a verdict worse


def implementations(run: RunData) -> list[list[PathInfo]]:
    """The paths that were measured, with those that run one function together, from the most work."""
    measured = {m.path for m in run.measurements if not m.is_declined}
    failing = Counter(m.path for m in run.measurements if m.exceeds())
    groups = grouped((p for p in run.paths if p.name in measured), lambda p: p.backend or p.name)
    return sorted(groups.values(), key=lambda paths: -sum(failing[path.name] for path in paths))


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


def _tie_breakers(measured: Sequence[Measurement]) -> Columns:
    # The cases for the ways of calling are many on few shapes, and would outvote the others on any size.
    varied = [m for m in measured if m.series not in (call_options.SERIES, further_calls.SERIES)] or measured
    return columns([facts_of(m.recipe, m.threads) for m in varied[:: len(varied) // _TIE_BREAKERS + 1]])


class _Loop:
    """Takes one lab's failures through cluster, prove and induce, for as long as that finds anything new."""

    def __init__(self, lab: Lab, progress: Progress) -> None:
        self._lab, self._progress = lab, progress
        self.cases: Columns = {}  # the run's, which break ties between conditions
        self.failures: list[Failure] = []
        self._patience = PRESETS[lab.plan.preset].patience
        self._proofs_left, self._fruitless = _PROOFS_FOR_EACH_PATIENCE * self._patience, 0
        self._given_up: set[Symptom] = set()

    def explain(self, measurements: Sequence[Measurement], defects: Defects) -> Defects:
        """Those that it has had before are not added again."""
        failures, had = self.failures, {id(failure[0].measurement) for failure in self.failures}
        failures += clearest_first(m for m in measurements if id(m) not in had)
        while True:
            # An error that is barely over the limit is a poor example, even in a call that is far off.
            for least, (done, failure) in product((CLEAR, 0), enumerate(failures)):
                while symptom := self._unaccounted(failure, defects, least):
                    self._progress.detail(f"{counted(len(failures) - done, 'failing case')} left to explain")
                    defects = self._trace(symptom, defects)
            untested = [defect.number for defect in defects if not is_tested(defect)]
            if not untested:
                return defects
            for number in untested:  # which may narrow their conditions, and so leave failures outside
                self._progress.detail(
                    f"testing when defect {untested.index(number) + 1} of {len(untested)} shows"
                )
                defects = challenge(self._lab, defects.by_number[number], defects, self.cases)

    def _unaccounted(self, failure: Failure, defects: Defects, least: float) -> Symptom | None:
        owners = cluster(failure, defects)
        left = (symptom for symptom in failure if not owners[symptom] and symptom not in self._given_up)
        return next((symptom for symptom in left if symptom.capped_ratio >= least), None)

    def _trace(self, symptom: Symptom, defects: Defects) -> Defects:
        lab = self._lab
        # An experiment on a huge case takes many seconds, so one is made only if no known defect fits.
        defect = likeliest(symptom, defects) if symptom.is_huge else None
        defect = defect or confirm(lab, symptom, defects) or self._proved(symptom, defects)
        defect = defect or likeliest(symptom, defects)
        if not defect:
            self._given_up.add(symptom)
            return defects
        is_new = defect.number not in defects.by_number
        defects = induce(lab, defect.with_member(symptom), defects, self.cases)
        if not is_new:
            return defects
        defects = without_explained(lab, defects.by_number[defect.number], defects)
        return induce(lab, defects.by_number[defect.number], defects, self.cases)

    def _proved(self, symptom: Symptom, defects: Defects) -> Defect | None:
        """None once proofs keep finding what is already known."""
        if not self._proofs_left or (defects.reaching(symptom) and self._fruitless >= self._patience):
            return None
        defect = prove(self._lab, symptom, defects)
        was_known = defect.number in defects.by_number and defect.applies(symptom.measurement)
        self._proofs_left, self._fruitless = self._proofs_left - 1, self._fruitless + 1 if was_known else 0
        return defect


class Investigation:
    """The diagnosis of one implementation. It can `begin` on a part of a run, while the rest is measured."""

    def __init__(self, executor: Executor, plan: Plan, paths: Sequence[PathInfo], progress: Progress) -> None:
        self._executor, self._paths, self._progress = executor, paths, progress
        groups = grouped(sorted(paths, key=lambda path: path.fused), lambda path: path.fused)
        self._labs = [Lab(executor, group, plan) for group in groups.values()]
        self._loops = {lab: _Loop(lab, progress) for lab in self._labs}
        self._defects = Defects()

    def _known(self, run: RunData) -> list[Measurement]:
        """In an order of their own, so that it does not matter how the sweep's work was split."""
        targets = (target for path in self._paths for target in run.targets if target.path == path.name)
        known = sorted((m for t in targets for m in run.counted(t)), key=lambda m: (m.path, repr(m.recipe)))
        for lab in self._labs:
            lab.twice = any(not m.repeatable or m.fault == "second_call" for m in known)
        return known

    def _explain(self, lab: Lab, measured: Sequence[Measurement]) -> None:
        self._loops[lab].cases = _tie_breakers(measured)
        self._defects = self._loops[lab].explain([m for m in measured if lab.runs(m.path)], self._defects)

    @np.errstate(all="ignore")  # a faulty kernel's outputs may be anything
    def begin(self, run: RunData) -> None:
        """Fused paths wait, since they are taken to have all the defects of the others."""
        measured = [m for m in self._known(run) if not m.is_declined]
        if not self._paths[0].signature_mismatch and not nondeterminism(self._labs, measured):
            self._explain(self._labs[0], measured)

    @np.errstate(all="ignore")
    def finish(self, run: RunData) -> Diagnosed:
        known, labs, added = self._known(run), self._labs, list[Measurement]()
        if self._paths[0].signature_mismatch:
            return Diagnosed([of_mismatch(labs[0], known)] if known else [], [])
        measured = [m for m in known if not m.is_declined]
        if varying := nondeterminism(labs, measured):
            return Diagnosed([varying], [])

        def met(*among: Lab) -> list[Measurement]:
            return [m for lab in among for m in lab.failures() if _is_chosen(run, m)]

        for lab in labs:
            self._explain(lab, measured)
            # The experiments may have met another defect.
            unexplained = [m for m in met(lab) if not self._defects.touching(m)]
            unexplained.sort(key=lambda m: m.severity_in(), reverse=True)
            more = {id(m): m for m in (*_worse(met(lab), known), *unexplained[:_UNEXPLAINED])}
            added += more.values()
            if more:
                self._defects = self._loops[lab].explain(list(more.values()), self._defects)
        defects = self._defects
        assigned: dict[Defect, list[Symptom]] = {defect: [] for defect in defects}
        for lab, loop in self._loops.items():
            for defect, symptoms in assign(loop.failures, defects.of_paths(lab.path.fused)).items():
                assigned[defect] += symptoms
        added += _worse(met(*labs), [*known, *added])
        self._progress.detail("writing the examples and scripts")
        diagnoses = WriteUp(labs, defects, assigned).diagnoses(self._executor)
        return Diagnosed(with_conventions_tried(labs[0], diagnoses, [*measured, *added]), added)
