"""Where an error starts, which is known even when its cause is not."""

from bnaudit.cases.recipe import SMALLEST_WIDE_EPS, Recipe
from bnaudit.diagnose.error_pattern import scatter
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import ALIKE, CLEAR, REMOVED, Symptom, capped_ratio
from bnaudit.norms.outputs import BACKWARD, GRADIENT_SUMS, RUNNING_STATISTICS, is_gradient
from bnaudit.results import LIMIT


def _with_every_output(lab: Lab, symptom: Symptom) -> Symptom:
    """The symptom in a call that returns all that a stage can be seen in, if it shows there."""
    own = symptom.recipe
    full = own.but(
        weights="normal" if own.weights == "absent" else own.weights,
        running="zero" if own.training else own.running,
        momentum=own.momentum or 0.1,
    )
    # A small eps, or it would hide the error of a tiny variance from y.
    keenest = full.but(
        frozen=(), eps=max(min(own.eps, 1e-5 * 4.0 ** (own.scale - own.spread)), SMALLEST_WIDE_EPS)
    )
    tried: tuple[Recipe, ...] = (lab.widened(keenest).but(params="fp32"), keenest, full)
    shown = (symptom.as_bad_in(lab.measure(recipe)) for recipe in tried if lab.is_quick(recipe))
    return next(filter(None, shown), symptom)


def first_stage(lab: Lab, symptom: Symptom, *, misreads: bool = False) -> str:
    """A key of STAGES. `symptom` is the first output of its call that no known defect accounts for.

    A kernel that `misreads` x does so in either mode, and first for the statistics.
    """
    if not symptom.output or symptom.fault:
        return "call"
    if lab.op.has_reference:  # of which only the two passes are known
        return "dx" if is_gradient(symptom.output) else "call"
    seen = _with_every_output(lab, symptom)
    recipe, output, size = seen.recipe, seen.output, seen.capped_ratio

    def is_off(*names: str) -> bool:
        """Whether one of these is off by enough to have the same source."""
        return any(capped_ratio(seen.measurement.outputs.get(n)) > max(LIMIT, size / ALIKE) for n in names)

    if output in BACKWARD:
        return "backward_sums" if is_off(*GRADIENT_SUMS) else "dx"
    if output == "save_mean" or (output == "save_invstd" and is_off("running_var")):
        return "statistics"
    if output == "x_plus_z":
        return "call"
    if not recipe.grouping.spans_batch and output not in RUNNING_STATISTICS:
        trial = lab.trial(recipe, "y")  # an error of the statistics moves a whole row alike
        is_scattered = (
            trial and not seen.is_non_finite and scatter(trial.around_worst("y"), "y", seen.share / REMOVED)
        )
        return "normalisation" if is_scattered else "statistics"
    if not recipe.training:
        return "running_update" if output in RUNNING_STATISTICS else "normalisation"
    # Eval mode takes no statistics, so what is off there too is in the normalisation.
    evaluated = lab.measure(recipe.but(training=False, running="matching"))
    in_eval = capped_ratio(evaluated.outputs.get("y")) if evaluated else 0.0
    is_in_eval_too = not misreads and in_eval > max(
        LIMIT, capped_ratio(seen.measurement.outputs.get("y")) / REMOVED
    )
    if output in RUNNING_STATISTICS:
        is_passed_on = is_off("y", "save_mean", "save_invstd") and (seen.is_non_finite or not is_in_eval_too)
        return "statistics" if is_passed_on or size < CLEAR else "running_update"
    if any(
        seen.measurement.outputs[n].non_finite for n in RUNNING_STATISTICS if n in seen.measurement.outputs
    ):
        return "statistics"  # a variance that overflows in training may do so in eval mode too
    is_hidden = recipe.running == "absent" or (recipe.parameter_format.itemsize == 2 and not seen.is_gross)
    return (
        "statistics" if (is_off(*RUNNING_STATISTICS) or is_hidden) and not is_in_eval_too else "normalisation"
    )
