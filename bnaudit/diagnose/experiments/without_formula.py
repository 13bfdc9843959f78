"""The experiments for a kernel with a reference of its own, of whose formula nothing is known."""

from dataclasses import replace
from itertools import pairwise

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.error_pattern import pattern_of
from bnaudit.diagnose.experiments.call_options import on_fresh_plain_values
from bnaudit.diagnose.experiments.overflow import in_fp32
from bnaudit.diagnose.experiments.strides import fixing_layout, of_tensors
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import is_gradient
from bnaudit.results import LIMIT
from bnaudit.wording import joined, number

_SLIGHT, _FEW_ULPS = 1 / 32, 16  # ULPs of the data's format, at the output's size
_OFFSETS = (256, 1024)  # |mean|/std
_GROWTH = (2, 8)  # of the ratio between those, where the error goes with the square and its bound does not
_FALL, _CLIFF = 2.5, 16  # of the ratio: the least on a sixteenth of a sum, and the most on a quarter
_SMALL = -8  # the exponent of an x whose variance is near eps
_EPS = (1e-12, 1e-8, 1e-6, 1e-5)
_FRESH_INPUTS = 3
_OF_PATTERNS = {
    "unwritten": Proof(
        "dropped_elements", "", "tail", title="The last elements of {output} are not computed"
    ),
    "truncated": Proof(
        "output_rounding",
        "",
        "truncation",
        title="It does not round {output} to nearest",
        remedy="Round to nearest before the cast. A plain cast to an integer truncates.",
    ),
    "unsaturated": Proof(
        "range_overflow",
        "",
        "saturation",
        title="It does not saturate {output}",
        remedy="Clamp to the range that the reference does, before the cast.",
        kind="logic",
    ),
}


def _fresh(lab: Lab, symptom: Symptom) -> Symptom | None:
    own = symptom.recipe
    others = (own.but(seed=own.seed + step + 1) for step in range(_FRESH_INPUTS))
    return next(filter(None, (symptom.seen_in(lab.measure(recipe)) for recipe in others)), None)


def _by_pattern(lab: Lab, symptom: Symptom) -> Outcome:
    """What is seen in one input's wrong elements predicts those of another."""
    output = symptom.output
    first = lab.trial(symptom.recipe, output)
    known = first.expected.get(output) if first else None
    if not known or known.kind not in _OF_PATTERNS:
        return None
    # An overflow may leave NaN at the end too, but not on ordinary values.
    fresh = (on_fresh_plain_values if known.kind == "unwritten" else _fresh)(lab, symptom)
    second = fresh and lab.trial(fresh.recipe, output)
    if not second or output not in second.expected or second.expected[output].kind != known.kind:
        return None
    proof = _OF_PATTERNS[known.kind]
    evidence = f"{pattern_of(second, output)} Another input shows the same."
    return replace(proof, evidence=evidence, title=proof.title.format(output=output))


def _by_strides(lab: Lab, symptom: Symptom) -> Outcome:
    if not (fresh := on_fresh_plain_values(lab, symptom)):
        return None
    layout = fixing_layout(lab, fresh)
    return of_tensors(symptom, layout, "") if layout else REFUTED


def _by_eps(lab: Lab, symptom: Symptom) -> Outcome:
    """An underflow is hidden by any larger eps. This error goes with one value, and is back with a larger."""
    own, probe = symptom.recipe, plain(symptom.recipe).but(scale=_SMALL, seed=symptom.recipe.seed + 1)
    if not (fresh := symptom.seen_in(lab.measure(probe.but(eps=1e-3)))):
        return REFUTED
    for eps in _EPS:
        if all(each.is_gone_in(lab.measure(each.recipe.but(eps=eps))) for each in (fresh, symptom)):
            words = f"{symptom.output} is off with eps = {own.eps:g}, and on a fresh input with 0.001. "
            words += f"With {eps:g}, both are right."
            remedy = "Use eps as it is passed in, and where the reference does."
            return Proof("eps_handling", words, remedy=remedy)
    return None


def _by_offset(lab: Lab, symptom: Symptom) -> Outcome:
    """A bound grows in step with the mean, and the error of a one-pass variance with its square."""
    own = symptom.recipe
    if not symptom.is_gone_in(lab.measure(plain(own).but(scale=own.scale, eps=own.eps))):
        return REFUTED
    for dtype in dict.fromkeys(("fp32", own.dtype)):
        probe = lab.widened(plain(own)).but(dtype=dtype, scale=-2, seed=own.seed + 1)
        measured = [lab.measure(probe.but(offset=offset)) for offset in _OFFSETS]
        for name in (name for name in symptom.measurement.outputs if not is_gradient(name)):
            near, far = (m.outputs[name].ratio if m and m.exceeds(outputs=[name]) else 0 for m in measured)
            if near and _GROWTH[0] < far / near < _GROWTH[1]:
                growth = far / near * _OFFSETS[1] / _OFFSETS[0]
                words = (
                    f"On centred values {symptom.output} is right. From |mean|/std = {_OFFSETS[0]} to "
                    f"{_OFFSETS[1]:,}, the error of {name} grows {growth:.0f} times, as a square does."
                )
                return Proof("one_pass_variance", words)
    return None


def _by_fp32(lab: Lab, symptom: Symptom) -> Outcome:
    """A wrong formula shows more clearly in fp32. An error that goes away there comes from the 16 bits."""
    fresh, output = _fresh(lab, symptom), symptom.output
    if not fresh:
        return None
    wide = [in_fp32(lab, each) for each in (symptom, fresh)]
    if not all(m and not m.outputs[output].exceeds() for m in wide):
        return REFUTED if all(wide) else None
    words = f"Here {symptom.describe()}, and a fresh input fails too. As fp32, both are right."
    if symptom.is_non_finite or symptom.error.size_ulps > _FEW_ULPS:
        title = "A step in 16 bits overflows, underflows or loses most of its digits"
        remedy = f"Compute every step to {output} in fp32, sums included, and cast only the result."
        return Proof("range_overflow", words, "16 bits", title=title, remedy=remedy)
    return Proof(
        "output_rounding",
        words,
        "16 bits",
        title="It rounds to 16 bits where its reference does not",
        remedy="Keep every step and sum in fp32. If that rounding is meant, add it to the reference.",
    )


def _quartered(recipe: Recipe) -> Recipe:
    sizes = list(recipe.shape)
    for _ in range(2):
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return recipe.but(shape=tuple(sizes))


def _by_length(lab: Lab, symptom: Symptom) -> Outcome:
    """The error of a long sum falls by degrees as that gets shorter. A fault in logic ends all at once."""
    output = symptom.output
    if symptom.is_wrong or not (fresh := _fresh(lab, symptom)):
        return None
    first = fresh.recipe.but(dtype="fp32")
    measured = [lab.measure(recipe) for recipe in (first, _quartered(first), _quartered(_quartered(first)))]
    ratios = [m.outputs[output].ratio for m in measured if m and output in m.outputs]
    if len(ratios) < len(measured) or not all(b < a < _CLIFF * b for a, b in pairwise(ratios)):
        return None
    falls = joined([number(ratio) for ratio in ratios])
    words = f"On a fresh input, and on a quarter and a sixteenth of it, the ratio of {output} is {falls}."
    return Proof("serial_summation", words) if ratios[0] > max(LIMIT, _FALL * ratios[-1]) else None


def _may_be_of_16_bits(lab: Lab, symptom: Symptom) -> bool:
    return symptom.recipe.format.itemsize == 2 and (
        symptom.is_non_finite or symptom.error.size_ulps > _SLIGHT
    )


def _has_eps(lab: Lab, symptom: Symptom) -> bool:
    return bool(lab.path.example and "eps" in lab.path.example.names)


PATTERN = Experiment(name="unwritten, truncated or unsaturated elements", run=_by_pattern)
STRIDES = Experiment(name="a tensor read in the wrong order", run=_by_strides)
EPS = Experiment(name="a fault in the use of eps", applies=_has_eps, run=_by_eps)
OFF_CENTRE = Experiment(name="cancellation", run=_by_offset)
LONG_SUMS = Experiment(name="long sums", run=_by_length)
SIXTEEN_BITS = Experiment(name="steps in 16 bits", applies=_may_be_of_16_bits, run=_by_fp32)
