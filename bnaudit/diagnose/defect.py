"""One defect while it is being studied: where it was confirmed, where it went, and so what it needs."""

from collections.abc import Callable, Iterable

import numpy as np

from bnaudit.diagnose.causes import CAUSES, Kind, Proof
from bnaudit.diagnose.induction import Columns, columns, holds, induced, true_of_all
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.neighbours import neighbours
from bnaudit.diagnose.ranges import is_overflow_of_variance
from bnaudit.diagnose.simplify import affordable
from bnaudit.diagnose.symptom import ALIKE, CLEAR, Symptom
from bnaudit.outputs import GRADIENT_SUMS, STAGES
from bnaudit.recipe import Recipe
from bnaudit.results import Measurement
from bnaudit.results.conditions import Clause, Conditions
from bnaudit.results.facts import Facts, facts_of

_ROUNDS = 12  # of trying to break the conditions. Each halves the doubt about a threshold, or better
_TRIES = 4  # in a round, for each condition
_ANCHORS = 3  # the confirmed inputs that those tries start from
_BUDGET = 1 << 27  # elements in all of one defect's neighbours: some seconds of a kernel on a CPU
_OF_ONE_SUM = ("low_precision_accumulation", "serial_summation", "dropped_elements")
_MARGIN = 2  # for a rounding error, which at a threshold passes the limit or not by luck


def facts(measurement: Measurement) -> Facts:
    return facts_of(measurement.recipe, measurement.threads)


class Defect:
    """One with a `parent` is another loss of the parent's code, and shares its conditions."""

    def __init__(
        self, lab: Lab, proof: Proof, example: Symptom, others: Columns, parent: "Defect | None" = None
    ) -> None:
        self.parent = parent
        self.lab, self.proof, self.example, self._others = lab, proof, example, others
        self.stage, self._conditions = proof.stage, Conditions(were_sought=False)
        self.confirmed: list[Symptom] = [example]
        self._proofs: dict[tuple[str, Recipe, str], Proof | None] = {}
        self._shown: dict[Recipe, Facts] = {example.recipe: facts(example.measurement)}
        self._cleared: dict[Recipe, Facts] = {}
        self._suspects: dict[Recipe, Symptom] = {}  # neighbours that fail, by this defect or another
        self._doubts: list[Symptom] = []  # those that a rounding error may be behind, unproved
        self._tried: set[Recipe] = set()
        self._budget, self._effort = _BUDGET, "quick"

    @property
    def conditions(self) -> Conditions:
        return (self.parent or self)._conditions

    @property
    def kind(self) -> Kind:
        return self.proof.kind or CAUSES[self.proof.cause].kind

    @property
    def is_unknown(self) -> bool:
        return self.proof.cause == "unknown"

    def reaches(self, symptom: Symptom) -> bool:
        """Whether it could be behind this symptom, wherever that was seen."""
        if self.example.fault or symptom.fault:
            return symptom.fault == self.example.fault or self.proof.mechanism == "history"
        if (
            self.stage == "backward_sums"
            and self.proof.cause in _OF_ONE_SUM
            and not symptom.recipe.grouping.pools
        ):
            return symptom.output in GRADIENT_SUMS  # dx has sums of its own
        return symptom.output in STAGES[self.stage] or self.proof.cause == "serial_summation"

    def could_cause(self, symptom: Symptom) -> bool:
        """Whether a symptom that no test confirms may be taken for one of its own. No overflow is slight."""
        return self.reaches(symptom) and (symptom.is_gross or not self.proof.mechanism.endswith("large"))

    def applies(self, measurement: Measurement) -> bool:
        return self.conditions.hold(facts(measurement))

    def proof_in(self, lab: Lab, symptom: Symptom) -> Proof | None:
        """The evidence that this symptom is this defect's, if it is."""
        key = symptom.measurement.path, symptom.recipe, symptom.output
        if key not in self._proofs:
            testable = symptom if symptom.fault else affordable(lab, symptom)
            proof = self.proof.again(lab, testable) if self.reaches(symptom) else None
            is_of_sums = proof and proof.cause == "low_precision_accumulation"
            self._proofs[key] = None if is_of_sums and is_overflow_of_variance(lab, testable) else proof
        return self._proofs[key]

    def confirm(self, symptom: Symptom, proof: Proof | None = None) -> None:
        self.confirmed.append(symptom)
        if (
            proof
            and proof.stage
            and not proof.formula
            and list(STAGES).index(proof.stage) < list(STAGES).index(self.stage)
        ):
            self.stage = proof.stage
        self.widen(symptom)

    def widen(self, symptom: Symptom) -> None:
        """Make the conditions hold for a symptom that was traced to this defect."""
        if self.parent:
            self.parent.widen(symptom)
            return
        self._shown[symptom.recipe] = facts(symptom.measurement)
        self._cleared.pop(symptom.recipe, None)
        if not self.applies(symptom.measurement):
            self._induce()

    def _induce(self) -> None:
        shown, cleared = (columns(list(rows.values())) for rows in (self._shown, self._cleared))
        margin = _MARGIN if self.kind == "precision" else 1
        found = induced(shown, cleared, self._others, margin, effort=self._effort)
        left = np.logical_and.reduce(
            [np.ones(len(self._others["n"]), bool), *(holds(c, self._others) for c in found.clauses)]
        )
        scope = (
            c for c in self.proof.scope if holds(c, shown).all() and not holds(c, self._others)[left].all()
        )
        self._conditions = Conditions(tuple(dict.fromkeys((*scope, *found.clauses))))

    def _try(self, anchor: Symptom, recipes: Iterable[Recipe]) -> None:
        for recipe in recipes:
            if recipe in self._tried or recipe in self._shown or recipe.elements > self._budget:
                continue
            self._tried.add(recipe)
            self._budget -= recipe.elements
            m = self.lab.measure(recipe)
            if not m or m.is_declined or ((m.fault or not m.outputs) and not anchor.fault):
                continue
            # Without the anchor's output, as dweight is without a weight, a later one may still be off.
            others = (s for s in Symptom.all_in(m) if self.reaches(s) and s.fault == anchor.fault)
            seen = anchor.seen_in(m) or next(others, None)
            if seen:
                self._suspects[recipe] = seen
            own = anchor.seen_in(m) if anchor.output in m.outputs else seen
            if not own or own.capped_ratio < anchor.capped_ratio / ALIKE:
                self._cleared[recipe] = facts(m)

    def _settle(self, is_anothers: Callable[["Defect", Symptom], bool]) -> None:
        """Test each failure outside the conditions."""
        self._induce()
        while outside := [s for s in self._suspects.values() if not self.applies(s.measurement)]:
            suspect = self._suspects.pop(min(outside, key=lambda s: s.recipe.elements).recipe)
            is_free = not is_anothers(self, suspect)
            # With no test of its own, an unknown cause must not claim what another defect may have done.
            if (is_free or not self.is_unknown) and (proof := self.proof_in(self.lab, suspect)):
                self.confirm(suspect, proof)
            elif is_free and suspect.recipe not in self._cleared and self.kind == "precision":
                self._doubts.append(suspect)

    def _anchors(self) -> list[Symptom]:
        """The example, and the strongest and the latest of the cheap inputs on which it is clear."""
        most, floor = max(CHEAP, self.example.recipe.elements), min(CLEAR, self.example.capped_ratio)
        own = [s for s in self.confirmed if self.lab.runs(s.measurement.path)]
        clear = [s for s in own if s.recipe.elements <= most and s.capped_ratio >= floor]
        anchors = (self.example, max(clear, key=lambda s: s.capped_ratio), *reversed(clear))
        return list({s.recipe: s for s in anchors}.values())[:_ANCHORS]

    def _breaking_only(self, clause: Clause, anchor: Symptom) -> list[Recipe]:
        """Fresh inputs that meet every condition but this one, from both ends of what it leaves out."""
        rest = Conditions(tuple(c for c in self.conditions.clauses if c != clause))
        every = neighbours(self.lab, anchor.recipe, is_thorough=True)
        known = {r: facts_of(r, r.threads or self.lab.plan.threads) for r in every}
        found = [r for r, own in known.items() if rest.hold(own) and not any(c.holds(own) for c in clause)]
        found.sort(key=lambda r: (known[r][clause[-1].fact], -r.elements))
        picked = {found[i * (len(found) - 1) // (_TRIES - 1)]: None for i in range(_TRIES)} if found else {}
        # And those most like every confirmed input, where a look-alike of the true condition would break.
        table = columns([known[recipe] for recipe in found])
        likeness = sum(
            (c.holds(table) for c in true_of_all(columns(list(self._shown.values())), 1)),
            np.zeros(len(found)),
        )
        picked |= dict.fromkeys(found[i] for i in np.argsort(-likeness, kind="stable")[: _TRIES - 1])
        return [recipe.but(seed=recipe.seed + 1) for recipe in picked]

    def find_conditions(self, is_anothers: Callable[["Defect", Symptom], bool]) -> None:
        """A first guess, from the example's neighbours."""
        if not self.example.measurement.fatal and not self.parent:  # every try would cost a worker
            self._try(self.example, neighbours(self.lab, self.example.recipe, is_thorough=False))
            self._settle(is_anothers)

    def test_conditions(self, is_anothers: Callable[["Defect", Symptom], bool]) -> None:
        """Try to make it fail outside each condition, on fresh inputs, until that no longer succeeds."""
        if self.example.measurement.fatal or self.parent:
            return
        self._effort = "guess"
        self._settle(is_anothers)
        for _ in range(_ROUNDS):
            before = self.conditions
            for anchor in self._anchors():
                for clause in before.clauses:
                    self._try(anchor, self._breaking_only(clause, anchor))
            self._settle(is_anothers)
            # A condition is not shown to be necessary while a like failure outside it has no other cause.
            while self._doubts:
                if (
                    not is_anothers(self, doubt := self._doubts.pop())
                    and doubt.output == self.example.output
                    and self.could_cause(doubt)
                ):
                    self.widen(doubt)
            if self.conditions == before:
                break
        self._effort = "final"
        self._settle(is_anothers)
