"""Step 2: tracing a failure to a defect by experiment."""

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.cluster_failures import cluster, distance
from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.experiments import Explanation, explain, explain_a_clearer_view
from bnaudit.diagnose.experiments.overflow import is_gone_in_fp32, is_overflow_of_variance
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.shared_fix import in_same_code, parent_of, special_call_of
from bnaudit.diagnose.simplify import affordable, simplified
from bnaudit.diagnose.symptom import ALIKE, Symptom
from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.results.call_facts import facts_of


def _informed(lab: Lab, defects: Defects) -> Lab:
    return lab.knowing([(d.conditions, d.proof.formula.name) for d in defects if d.proof.formula])


def proof_in(lab: Lab, symptom: Symptom, defect: Defect, defects: Defects) -> Proof | None:
    """The evidence that this symptom is this defect's, if it is."""

    def tested() -> Proof | None:
        testable = symptom if symptom.fault else affordable(lab, symptom)
        proof = defect.experiment.again(_informed(lab, defects), testable, defect.proof)
        is_of_sums = proof and proof.cause == "low_precision_accumulation"
        return None if is_of_sums and is_overflow_of_variance(lab, testable) else proof

    key = "proof", defect.example, symptom.measurement.path, symptom.recipe, symptom.output
    return lab.once(key, tested) if defect.reaches(symptom) else None


def _candidates(symptom: Symptom, defects: Defects) -> list[Defect]:
    """The defects that a symptom may turn out to be. A loss in special code needs the call that picks it."""
    own = next(iter(in_same_code(defects, symptom)), None)
    return [
        defect
        for defect in defects
        if not defect.parent or (root := defects.root_of(defect)) is own or not special_call_of(root)
    ]


def _passing_a_test(lab: Lab, symptom: Symptom, defects: Defects) -> Defect | None:
    named = [defect for defect in _candidates(symptom, defects) if not defect.is_unknown]
    for defect in sorted(named, key=lambda defect: not defect.applies(symptom.measurement)):
        if proof := proof_in(lab, symptom, defect, defects):
            return defect.confirmed_in(symptom, proof)
    return None


def confirm(lab: Lab, symptom: Symptom, defects: Defects) -> Defect | None:
    """The known defect whose own test succeeds on a symptom. That is far cheaper than a new proof."""
    special = next((defect for defect in in_same_code(defects, symptom) if defect.reaches(symptom)), None)
    is_in_its_code = special and special.applies(symptom.measurement) and not symptom.is_non_finite
    return (
        special
        if is_in_its_code and is_gone_in_fp32(lab, symptom)
        else _passing_a_test(lab, symptom, defects)
    )


def _simplified(lab: Lab, symptom: Symptom, defects: Defects) -> Symptom:
    """It stays out of the conditions of other defects, or it would slide into one of them."""
    if (symptom := affordable(lab, symptom)).is_costly:
        return symptom
    others = (defect for defect in defects if not defect.is_unknown and defect.reaches(symptom))
    avoided = [defect.conditions for defect in others if not defect.applies(symptom.measurement)]

    def allows(recipe: Recipe) -> bool:
        facts = facts_of(recipe, recipe.threads or lab.plan.threads)
        return not any(conditions.hold(facts) for conditions in avoided)

    return simplified(lab, symptom, allows)


def _source(symptom: Symptom, defects: Defects) -> Symptom:
    """The first output of the same call that is off by enough to have caused this one."""
    for earlier, owner in cluster(Symptom.all_in(symptom.measurement), defects).items():
        is_open = not owner and not earlier.fault and earlier.output not in RUNNING_STATISTICS
        if is_open and symptom.capped_ratio <= ALIKE * earlier.capped_ratio:
            return earlier
        if earlier.output == symptom.output:
            break
    return symptom


def _taken_for(symptom: Symptom, found: Explanation, defects: Defects) -> Defect | None:
    """The known defect that an unexplained failure is taken to be."""
    simple, _, proof = found
    there = [defect for defect in defects.touching(simple.measurement) if defect.could_cause(simple)]
    # A rounding error comes and goes by luck, so its conditions cannot tell two of them apart.
    for defect in there if proof.kind == "logic" else defects:
        if defect.is_unknown and (defect.stage, defect.proof.kind) == (proof.stage, proof.kind):
            return defect
    # Harsh values blow a known defect up past what its test can see, and two at once fit neither's.
    # But a logic bug on ordinary values is not what a known rounding error looks like.
    if proof.kind == "logic" and simple.recipe.range != "wide" and simple.recipe.weights != "zero":
        there = [defect for defect in there if defect.proof.kind == "logic" and not defect.proof.formula]
    return min(there, key=lambda d: (not d.applies(symptom.measurement), distance(d, symptom)), default=None)


def _on_a_small_input(lab: Lab, found: Explanation) -> Symptom:
    """A formula that it took a large input to notice may fit a slighter error on a small one."""
    symptom, experiment, proof = found
    is_large = proof.formula and symptom.recipe.elements > CHEAP
    small = (symptom.seen_in(lab.measure(r)) for r in lab.on_plain_shapes(symptom.recipe) if is_large)
    return next((seen for seen in small if seen and experiment.again(lab, seen, proof)), symptom)


def prove(lab: Lab, symptom: Symptom, defects: Defects) -> Defect:
    """The defect behind a symptom, known or new. The experiments run on the plainest input that shows it."""
    simple = _source(_simplified(lab, symptom, defects), defects)
    if known := _passing_a_test(lab, simple, defects):
        return known.blamed_for(symptom)
    informed = _informed(lab, defects)
    found = explain(informed, simple)
    if not (defects.touching(simple.measurement) or simple.is_costly):
        found = explain_a_clearer_view(informed, found)
    simple, experiment, proof = found
    if proof.cause == "unknown":
        known = _taken_for(symptom, found, defects)
    elif same := [defect for defect in _candidates(simple, defects) if defect.proof.key == proof.key]:
        known = same[0].confirmed_in(simple, proof)
    if known:
        return known.blamed_for(symptom)
    confirmed, simple = (simple,), _on_a_small_input(informed, found)
    parent = parent_of(defects, lab, simple, proof)
    return Defect(
        number=defects.next_number,
        experiment=experiment,
        proof=proof,
        example=simple,
        stage=proof.stage,
        is_fused=lab.path.fused,
        parent=parent.number if parent else None,
        confirmed=tuple(dict.fromkeys((*confirmed, simple))),
        attributed=(symptom,),
    )


def without_explained(lab: Lab, new: Defect, defects: Defects) -> Defects:
    """Less the unexplained errors that were too slight to prove anything, but pass a new defect's test."""
    unknowns = [d for d in defects if d.is_unknown and not d.parent and d.is_fused == new.is_fused]
    for unknown in [] if new.is_unknown else unknowns:
        if unknown.number != new.parent and (proof := proof_in(lab, unknown.example, new, defects)):
            new = defects.by_number[new.number].confirmed_in(unknown.example, proof)
            defects = defects.without(unknown).with_defect(new)
    return defects
