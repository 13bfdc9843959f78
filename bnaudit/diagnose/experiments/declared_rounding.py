"""Proof by a declaration: the kernel is right once a rounding that models are trained with is allowed for."""

from dataclasses import replace
from functools import partial

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Experiment, Outcome, Proof, always
from bnaudit.diagnose.symptom import Symptom
from bnaudit.measure.plain import is_rounded_before_weight
from bnaudit.results import Measurement
from bnaudit.results.declarations import Options, spelled
from bnaudit.wording import joined

_SUM, _BEFORE_WEIGHT = "rounds_sum", "rounds_before_weight"
_ROUNDED = {
    _SUM: "x + z to 16 bits before it normalises that",
    _BEFORE_WEIGHT: "to 16 bits before it multiplies by the weight, as Llama does",
}
_FIXES = {_SUM: "add x and z in fp32", _BEFORE_WEIGHT: "multiply by the weight in fp32"}


def _declaring(lab: Lab, recipe: Recipe, options: Options) -> Measurement | None:
    seen = lab.once((recipe, options), lambda: lab.observe([recipe], declared=options))
    return seen[0].measurement if seen and seen[0].measurement.outputs else None


def _has_the_bits(lab: Lab, recipe: Recipe, options: Options) -> bool:
    """Declaring an early rounding widens the tolerance, and many a slight defect would fit in that."""
    seen = lab.observe([recipe], keep_outputs=True)
    conventions = replace(lab.conventions, **dict.fromkeys(dict(options), True))
    return bool(seen) and is_rounded_before_weight(lab.values(recipe), conventions, seen[0].arrays["y"])


def _roundings(lab: Lab, recipe: Recipe) -> Options:
    """The fewest under which y is right on two fresh inputs, where it is not right as declared."""
    probes = [recipe.but(seed=seed) for seed in (1, 2)]
    if not all(
        (m := lab.measure(probe)) and "y" in m.outputs and m.outputs["y"].exceeds() for probe in probes
    ):
        return ()
    for names in ((_SUM,), (_BEFORE_WEIGHT,), (_SUM, _BEFORE_WEIGHT)):
        options = tuple((name, True) for name in names)
        if _SUM in names and not lab.path.fused:
            continue
        declared = (_declaring(lab, probe, options) for probe in probes)
        is_right = all(m and not m.exceeds(outputs=["y"]) for m in declared)
        if is_right and (_BEFORE_WEIGHT not in names or _has_the_bits(lab, probes[0], options)):
            return options
    return ()


def _by_declaration(lab: Lab, symptom: Symptom) -> Outcome:
    own = symptom.recipe
    probe = lab.on_plain_shapes(Recipe(own.dtype, own.params).but(op=own.op, groups=1))[0]
    options = lab.once(("roundings", probe), partial(_roundings, lab, probe))
    declared = _declaring(lab, own, options) if options else None
    if not declared or symptom.output not in declared.outputs or symptom.seen_in(declared):
        return None
    return Proof(
        "output_rounding",
        f"With {spelled(options)}, {symptom.output} is right here, and y is right on two fresh inputs.",
        "declared",
        stage="normalisation",
        title=f"It rounds {joined([_ROUNDED[name] for name, _ in options])}",
        remedy=f"{joined([_FIXES[name] for name, _ in options]).capitalize()}, and cast only the result.",
        convention=options,
    )


def _may_declare(lab: Lab, symptom: Symptom) -> bool:
    is_narrow = symptom.recipe.format.itemsize == 2
    return lab.path.is_kernel and lab.op.allows(_BEFORE_WEIGHT) and is_narrow and bool(symptom.output)


DECLARED_ROUNDING = Experiment(
    name="a rounding that may be declared", applies=_may_declare, run=_by_declaration, goes_first=always
)
