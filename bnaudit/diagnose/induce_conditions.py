"""Step 3: the conditions of a defect, from where it shows and from neighbouring inputs where it does not."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.choosing_conditions import Columns, columns, holds, induced, true_of_all
from bnaudit.diagnose.cluster_failures import is_of_like_size
from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.neighbours import neighbours, repeated, repetitions
from bnaudit.diagnose.prove_cause import proof_in
from bnaudit.diagnose.symptom import ALIKE, CLEAR, Symptom
from bnaudit.norms.outputs import is_gradient
from bnaudit.results.call_facts import OF_VALUES, SIZES, Facts, facts_of
from bnaudit.results.conditions import Clause, Conditions
from bnaudit.results.measurement import PROMISES

_ROUNDS = 12  # of trying to break the conditions. Each halves the doubt about a threshold, or better
_TRIES = 4  # in a round, for each condition
_ANCHORS = 3  # the confirmed inputs that those tries start from
_BUDGET = 1 << 27  # elements in all of one defect's neighbours: some seconds of a kernel on a CPU
_OF_SHAPE = (*SIZES, "size_one_axis", "square")
_SAME_SIZE = 4  # times: as far as repeating an input moves the ratio of the same defect
_BY_CHANCE = [fault for _, fault in PROMISES.values()]  # other bits come and go with the values
_MARGIN = 2  # for a rounding error, which at a threshold passes the limit or not by luck


def induce(lab: Lab, defect: Defect, defects: Defects, cases: Columns) -> Defects:
    """With the defect's conditions made to hold for all that was traced to it.

    A new defect gets a first guess from its example's neighbours. `cases` are the run's, which break ties.
    """
    defects = defects.with_defect(defect)
    root, search = defects.root_of(defect), _Search(lab, defects, cases)
    if root.example.is_costly or root.example.fault in _BY_CHANCE:
        scope = Conditions(root.proof.scope, were_sought=bool(root.proof.scope))
        return defects.with_defect(replace(root, conditions=scope))
    if not root.neighbourhood.effort:
        near = neighbours(lab, root.example.recipe, is_thorough=False)
        root = search.settled(search.tried(_noting(root, effort="quick"), root.example, near))
    elif not all(map(root.conditions.hold, search.shown(root).values())):
        root = search.chosen(root)
    return defects.with_defect(root)


def is_tested(defect: Defect) -> bool:
    """Whether `challenge` has nothing left to do for it."""
    return defect.neighbourhood.effort != "quick"


def challenge(lab: Lab, root: Defect, defects: Defects, cases: Columns) -> Defects:
    """Try to make a defect fail outside each condition, on fresh inputs, until that no longer succeeds."""
    search = _Search(lab, defects, cases)
    root = search.settled(_noting(root, effort="guess"))
    for _ in range(_ROUNDS):
        before = root.conditions
        for anchor in _anchors(lab, root):
            for clause in before.clauses:
                root = search.tried(root, anchor, search.breaking_only(root, clause, anchor))
        root = search.after_repeating(search.without_doubts(search.settled(root)))
        if root.conditions == before:
            break
    root = search.settled(_noting(root, effort="final"))
    for _ in range(_ROUNDS):
        before, root = root.conditions, search.after_repeating(root)
        if root.conditions == before:
            break
    return defects.with_defect(root)


def _noting(defect: Defect, **changes: Any) -> Defect:
    return replace(defect, neighbourhood=replace(defect.neighbourhood, **changes))


def _anchors(lab: Lab, defect: Defect) -> list[Symptom]:
    """The example, and the strongest and the latest of the cheap inputs on which it is clear."""
    most, floor = max(CHEAP, defect.example.recipe.elements), min(CLEAR, defect.example.capped_ratio)
    own = [symptom for symptom in defect.confirmed if lab.runs(symptom.measurement.path)]
    clear = [symptom for symptom in own if symptom.recipe.elements <= most and symptom.capped_ratio >= floor]
    anchors = (defect.example, max(clear, key=lambda symptom: symptom.capped_ratio), *reversed(clear))
    return list({symptom.recipe: symptom for symptom in anchors}.values())[:_ANCHORS]


@dataclass(frozen=True)
class _Search:
    """What stays the same while one defect's conditions are sought. Its methods return the defect anew."""

    lab: Lab
    defects: Defects
    cases: Columns

    def shown(self, root: Defect) -> dict[Recipe, Facts]:
        family = [root, *self.defects.family_of(root)[1:]]
        own = {s.recipe: s.facts for defect in family for s in (*defect.confirmed, *defect.attributed)}
        return root.neighbourhood.repeats | own

    def chosen(self, root: Defect) -> Defect:
        """With the conditions that best fit what is known so far."""
        known, near = self.shown(root), root.neighbourhood
        shown = columns(list(known.values()))
        cleared = columns([facts_of(m.recipe, m.threads) for m in near.cleared if m.recipe not in known])
        margin = _MARGIN if root.proof.kind == "precision" else 1
        is_forward = bool(root.example.output) and not is_gradient(root.example.output)
        found = induced(shown, cleared, self.cases, margin, effort=near.effort, is_forward=is_forward).clauses
        left = np.logical_and.reduce(
            [np.ones(len(self.cases["n"]), bool), *(holds(c, self.cases) for c in found)]
        )
        scope = (
            c for c in root.proof.scope if holds(c, shown).all() and not holds(c, self.cases)[left].all()
        )
        return replace(root, conditions=Conditions(tuple(dict.fromkeys((*scope, *found)))))

    def tried(self, root: Defect, anchor: Symptom, recipes: Iterable[Recipe]) -> Defect:
        """With these neighbours of `anchor` run."""
        near, shown = root.neighbourhood, self.shown(root)
        cleared, suspects, new = list(near.cleared), list(near.suspects), list[Recipe]()
        budget = _BUDGET - sum(recipe.elements for recipe in near.tried)
        for recipe in dict.fromkeys(recipes):
            if recipe not in near.tried and recipe not in shown and recipe.elements <= budget:
                new.append(recipe)
                budget -= recipe.elements
        for m in self.lab.measure_all(new):
            if not m or m.is_declined or ((m.fault or not m.outputs) and not anchor.fault):
                continue
            if m.skipped_follow_up and not anchor.seen_in(m):
                continue
            # Without the anchor's output, as dweight is without a weight, a later one may still be off.
            others = (s for s in Symptom.all_in(m) if root.reaches(s) and s.fault == anchor.fault)
            if seen := anchor.seen_in(m) or next(others, None):
                suspects.append(seen)
            own = anchor.seen_in(m) if anchor.output in m.outputs else seen
            if not own or own.capped_ratio < anchor.capped_ratio / ALIKE:
                cleared.append(m)
        return _noting(root, tried=near.tried.union(new), cleared=tuple(cleared), suspects=tuple(suspects))

    def _is_anothers(self, root: Defect, symptom: Symptom) -> bool:
        """Whether another defect applies, and has been seen to cause an error of this size."""
        others = (d for d in self.defects.with_defect(root).reaching(symptom) if d.number != root.number)
        seen = (s for defect in others for s in defect.confirmed if s.is_non_finite == symptom.is_non_finite)
        return any(is_of_like_size(symptom, each, ALIKE) for each in seen)

    def settled(self, root: Defect) -> Defect:
        """With each failing neighbour outside the conditions put to the defect's test."""
        root = self.chosen(root)
        while outside := [s for s in root.neighbourhood.suspects if not root.applies(s.measurement)]:
            suspect, near = min(outside, key=lambda symptom: symptom.recipe.elements), root.neighbourhood
            root = _noting(root, suspects=tuple(each for each in near.suspects if each is not suspect))
            is_free = not self._is_anothers(root, suspect)
            if root.is_unknown and not is_free:  # with no test of its own, it must not claim another's doing
                continue
            if proof := proof_in(self.lab, suspect, root, self.defects.with_defect(root)):
                root = self.chosen(root.confirmed_in(suspect, proof))
            elif is_free and root.proof.kind == "precision" and suspect.measurement not in near.cleared:
                root = _noting(root, doubts=(*near.doubts, suspect))
        return root

    def without_doubts(self, root: Defect) -> Defect:
        """A condition is not shown to be necessary while a like failure outside it has no other cause."""
        for doubt in reversed(root.neighbourhood.doubts):
            is_alike = doubt.output == root.example.output and root.could_cause(doubt)
            if is_alike and not self._is_anothers(root, doubt):
                root = root.blamed_for(doubt)
                root = root if root.applies(doubt.measurement) else self.chosen(root)
        return _noting(root, doubts=())

    def after_repeating(self, root: Defect) -> Defect:
        """Fresh values may pass by luck at another size. So the failing ones are repeated past each bound."""
        on_shape = Conditions(
            tuple(c for c in root.conditions.clauses if any(x.fact in _OF_SHAPE for x in c))
        )
        found = dict(root.neighbourhood.repeats)
        for anchor in _anchors(self.lab, root) if on_shape.clauses else ():
            own_values = {fact: anchor.facts[fact] for fact in OF_VALUES}
            for series in repetitions(self.lab, anchor.recipe):
                facts = {r: facts_of(r, anchor.measurement.threads) | own_values for r in series}
                beyond = [recipe for recipe in series if not on_shape.hold(facts[recipe])]
                for recipe in dict.fromkeys((*beyond[:1], *beyond[-1:])):
                    seen = anchor.seen_in(repeated(self.lab, anchor.recipe, recipe))
                    if not seen or not 1 / _SAME_SIZE < seen.capped_ratio / anchor.capped_ratio < _SAME_SIZE:
                        break
                    found[recipe] = facts[recipe]
        new = [facts for recipe, facts in found.items() if recipe not in root.neighbourhood.repeats]
        if not new:
            return root
        # The neighbours that passed beyond these bounds owe it to their values, and would mislead.
        refuted = Conditions(tuple(c for c in on_shape.clauses if not all(map(Conditions((c,)).hold, new))))
        cleared = tuple(filter(refuted.hold_for, root.neighbourhood.cleared))
        return self.chosen(_noting(root, repeats=found, cleared=cleared))

    def breaking_only(self, root: Defect, clause: Clause, anchor: Symptom) -> list[Recipe]:
        """Fresh inputs that meet every condition but this one, from both ends of what it leaves out."""
        rest = Conditions(tuple(c for c in root.conditions.clauses if c != clause))
        every = neighbours(self.lab, anchor.recipe, is_thorough=True)
        known = {r: facts_of(r, r.threads or self.lab.plan.threads) for r in every}
        found = [r for r, own in known.items() if rest.hold(own) and not any(c.holds(own) for c in clause)]
        found.sort(key=lambda r: (known[r][clause[-1].fact], -r.elements))
        picked = {found[i * (len(found) - 1) // (_TRIES - 1)]: None for i in range(_TRIES)} if found else {}
        # And those most like every confirmed input, where a look-alike of the true condition would break.
        table, likely = (
            columns([known[r] for r in found]),
            true_of_all(columns([*self.shown(root).values()]), 1),
        )
        likeness = sum((condition.holds(table) for condition in likely), np.zeros(len(found)))
        picked |= dict.fromkeys(found[i] for i in np.argsort(-likeness, kind="stable")[: _TRIES - 1])
        return [recipe.but(seed=recipe.seed + 1) for recipe in picked]
