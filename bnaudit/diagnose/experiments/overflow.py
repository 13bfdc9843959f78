"""Proof by more range or more digits: the same values, times a power of two or in a wider format."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.error_pattern import scatter
from bnaudit.diagnose.first_stage import first_stage
from bnaudit.diagnose.lab import Lab, as_rows, with_rows
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import Symptom
from bnaudit.floats.arrays import round_to
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, FULL_SIZE, MEANS
from bnaudit.results import Measurement
from bnaudit.wording import capped

_HEADROOM = 6  # powers of two below 1, at which even a sum of a million squares fits fp16
_OUTLIER_BITS = 10
_NEARLY_FULL = 0.9  # of a format's largest value
_GRADUAL = 32  # times: twice what a quarter of x takes off an error that goes with its square
_FRESH_INPUTS = 3  # one must fail; an overflow at the very edge needs luck
_ROOMY = 64  # values in a channel: enough that a fit of two or three numbers cannot hide anything
_FEW_ROUNDINGS = 8  # ULPs at the output's size: half of one for each step of dx, and their cancelling
_SCATTERED = 0.02  # of the elements. One extra rounding puts about a quarter off
_WHAT = {
    "statistics": "The variance",
    "normalisation": "An intermediate value of y",
    "running_update": "The running update",
    "backward_sums": "A sum or product of the backward pass",
    "dx": "An intermediate value of dx",
}


class _Rescaling(NamedTuple):
    x: int  # exponents
    dy: int

    def of(self, recipe: Recipe, keeps_eps: bool) -> Recipe:
        return recipe.but(
            scale=recipe.scale + self.x,
            eps=recipe.eps * (1 if keeps_eps else 4.0**self.x),
            gradient_scale=recipe.gradient_scale + self.dy,
        )

    def __str__(self) -> str:
        return " and ".join(f"{name} times 2^{step}" for name, step in self._asdict().items() if step)


def _rescalings(symptom: Symptom) -> Iterator[_Rescaling]:
    own = symptom.recipe
    largest = own.magnitude + _OUTLIER_BITS * own.has_outlier
    has_dy = symptom.output in BACKWARD
    for headroom in (0, _HEADROOM):
        down_x, down_dy = min(0, -largest - headroom), min(0, -own.gradient_scale - headroom) * has_dy
        yield from (_Rescaling(0, down_dy), _Rescaling(down_x, 0), _Rescaling(down_x, down_dy))
    up_x, up_dy = max(0, min(own.spread - own.scale, 12 - largest)), max(0, -own.gradient_scale) * has_dy
    yield from (_Rescaling(0, up_dy), _Rescaling(up_x, 0), _Rescaling(up_x, up_dy))
    if not OPS[own.op].spans_batch and own.eps:  # in a constant row, eps alone sets 1/std
        yield _Rescaling(max(0, min(int(-math.log2(own.eps)) // 2 - _HEADROOM, 12 - largest)), 0)


def _is_fixed_by(lab: Lab, symptom: Symptom, step: _Rescaling) -> bool:
    # Scaled with x, eps cannot hide a wrong variance. Left alone, it shows whether the fault is in eps.
    if max(step) > 0:  # drawn anew at a larger scale, subnormal values would gain digits and stop being 0
        own, exact = lab.values(symptom.recipe), step.of(symptom.recipe, lab.path.compiles)
        scaled = {
            name: as_rows(getattr(own, name), own) * 2.0**power for name, power in step._asdict().items()
        }
        trial = lab.trial(exact, symptom.output, with_rows(lab.values(exact), **scaled))
        return bool(trial and symptom.is_gone_in(trial.measurement))
    # Another eps comes last, since it may cost a compilation.
    return all(symptom.is_gone_in(lab.measure(step.of(symptom.recipe, keeps))) for keeps in (True, False))


def _fades(lab: Lab, symptom: Symptom, step: _Rescaling) -> bool:
    """Whether the error shrinks with x, as when x leaks into an output. An overflow ends all at once."""
    last = symptom
    for power in range(-2, step.x - 2, -2):
        seen = symptom.seen_in(lab.measure(_Rescaling(power, step.dy).of(symptom.recipe, lab.path.compiles)))
        if not seen or not seen.is_gross:
            return bool(seen and seen.share * _GRADUAL > last.share > seen.share * 2)
        last = seen
    return False


def _by_rescaling(lab: Lab, symptom: Symptom) -> Outcome:
    """A power of two changes no rounding, so an error that it removes is one of range."""
    own = symptom.recipe
    is_at_the_top = abs(symptom.error.exact or 0) > own.format.largest * _NEARLY_FULL
    if symptom.is_non_finite and symptom.output in FULL_SIZE and is_at_the_top:
        return None  # any small error takes such an answer out of range
    steps = (step for step in dict.fromkeys(_rescalings(symptom)) if any(step))
    step = next((step for step in steps if _is_fixed_by(lab, symptom, step)), None)
    others = (symptom.seen_in(lab.measure(own.but(seed=own.seed + k))) for k in range(1, _FRESH_INPUTS + 1))
    fresh = next(filter(None, others), None) if step else None
    if not step or not fresh or not _is_fixed_by(lab, fresh, step):
        return REFUTED
    stage, is_overflow = first_stage(lab, symptom), min(step) < 0
    if is_overflow and not symptom.is_gross:
        return None  # scaled down, a slight error may just sink beneath the output's last digit
    if step.x < 0 and not symptom.is_non_finite and _fades(lab, symptom, step):
        return None
    if not is_overflow and step.x and not symptom.is_non_finite and stage != "statistics":
        return None  # a small x also magnifies any fault in the use of eps
    what = "The sum behind the mean" if symptom.output in MEANS else _WHAT[stage]
    # What grows as x shrinks is 1/std.
    verb = (
        "overflows" if is_overflow else "overflows or underflows" if symptom.is_non_finite else "underflows"
    )
    words = f"Here {symptom.describe()}, and a fresh input fails too. "
    words += f"With {step}, which changes no rounding, both are right."
    mechanism = (
        f"{'backward' if symptom.output in BACKWARD else 'forward'} {'large' if is_overflow else 'small'}"
    )
    remedy = f"Compute every step to {symptom.output} in fp32 or wider, and cast only the result."
    return Proof(
        "range_overflow",
        words,
        mechanism,
        stage=stage,
        title=f"{what} {verb}",
        remedy=remedy,
        is_overflow=is_overflow,
    )


def _holds_variance_in_fp16(lab: Lab, own: Recipe) -> bool:
    """At momentum 1 an fp32 running_var shows the variance's own digits."""
    probe = lab.widened(lab.on_plain_shapes(Recipe("fp16", "fp32", momentum=1.0, strides=own.strides))[0])
    trial = lab.trial(probe, "running_var") if lab.is_quick(probe) else None
    held = trial.got("running_var") if trial else np.zeros(1)
    return len(np.unique(held)) > 2 and bool((round_to(held, probe.format) == held).all())


def is_overflow_of_variance(lab: Lab, symptom: Symptom) -> bool:
    """Whether it is an overflow that would outlast wider sums, since the variance itself is held in fp16."""
    own = symptom.recipe
    if (
        own.dtype != "fp16"
        or not own.training
        or symptom.fault
        or not symptom.is_gross
        or not lab.op.spans_batch
    ):
        return False
    if not lab.once(("fp16 variance", own.strides), lambda: _holds_variance_in_fp16(lab, own)):
        return False
    proof = _by_rescaling(lab, symptom)
    return isinstance(proof, Proof) and proof.is_overflow and symptom.output not in BACKWARD


def in_fp32(lab: Lab, symptom: Symptom) -> Measurement | None:
    """The same values of 16-bit data, passed as fp32."""
    own, wide = symptom.recipe, symptom.recipe.but(dtype="fp32")
    if own.format.itemsize != 2 or not lab.can_run(wide) or symptom.fault:
        return None
    if not lab.op.has_reference:
        return lab.worked_around(own, "fp32")
    values = lab.values(own)  # a reference gives other results for other dtypes, so the case is judged anew
    tensors = {name: tensor.astype(np.float32) for name, tensor in values.tensors().items()}
    trial = lab.trial(wide, symptom.output, values.with_tensors(tensors))
    return trial.measurement if trial else None


def is_gone_in_fp32(lab: Lab, symptom: Symptom) -> bool:
    return symptom.is_gone_in(in_fp32(lab, symptom))


def _by_widening(lab: Lab, symptom: Symptom) -> Outcome:
    """Single elements are a few of the data's own ULPs off, and right when the same values come as fp32."""
    own, output = symptom.recipe, symptom.output
    if not is_gone_in_fp32(lab, symptom):
        return None
    sizes = list(own.shape)
    sizes[0 if own.grouping.spans_batch else -1] *= -(-_ROOMY // own.n)
    roomy = plain(own).but(seed=own.seed + 1, shape=tuple(sizes))
    trial = lab.trial(roomy, output) if lab.is_quick(roomy) else None
    fresh = symptom.seen_in(trial.measurement) if trial else None
    if not trial or not fresh or fresh.error.size_ulps > _FEW_ROUNDINGS:
        return None
    share = scatter(trial.around_worst(output), output)
    if share < _SCATTERED or not is_gone_in_fp32(lab, fresh):
        return None
    words = (
        f"On a fresh input, {share:.0%} of the elements of {output} fit no choice of statistics, "
        f"and are at most {capped(fresh.error.size_ulps)} ULP off. As fp32, the same values come out right."
    )
    stage = "dx" if output == "dx" else "normalisation"
    title = f"It computes {output} in 16-bit arithmetic"
    return Proof("output_rounding", words, stage, stage=stage, title=title)


# Any formula that gives NaN would match a NaN, so overflow is tested first.
RESCALING = Experiment(
    name="overflow and underflow", run=_by_rescaling, goes_first=lambda lab, symptom: symptom.is_non_finite
)
WIDENING = Experiment(
    name="steps in the data's own format",
    applies=lambda lab, symptom: symptom.output in ("y", "dx") and not symptom.is_non_finite,
    run=_by_widening,
)
