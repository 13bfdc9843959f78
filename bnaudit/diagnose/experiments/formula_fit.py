"""Proof by a model: another formula reproduces the kernel's error, in sign and size, on fresh inputs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.experiments.overflow import is_gone_in_fp32
from bnaudit.diagnose.formulas import Variant, variants
from bnaudit.diagnose.formulas.steps import Inputs, Steps, total
from bnaudit.diagnose.formulas.variant import Name
from bnaudit.diagnose.lab import CHEAP, Lab, Trial, with_row_count
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.symptom import REMOVED, Symptom
from bnaudit.floats.arrays import format_of, round_to, ulp
from bnaudit.norms.outputs import BACKWARD, GRADIENT_SUMS, OUTPUTS, RUNNING_STATISTICS
from bnaudit.results import LIMIT
from bnaudit.wording import counted

_SOUND_RATIO = 8  # the most that a sound algorithm has reached, and so the room that a prediction gets
# A value this near a rounding boundary falls on either side, by the order of an fp32 sum. So a fit may
# miss this share of the wrong elements in a channel, and this share of the wrong channels.
_MISSED_ELEMENTS, _MISSED_CHANNELS = 1 / 16, 1 / 8
# Of some 2**11 formulas, one matches 16 bits by chance once in 32 times, and then must match the first
# input too. The errors of one channel are not independent, so each channel gives only a few.
_BITS_NEEDED, _BITS_OF_A_CHANNEL = 16, 4
_FRESH_INPUTS = 6  # at most
_LONGEST = 1 << 18  # values in a channel: beyond that, trying every formula takes many seconds
FAR = 64  # |mean|/std at which a rounded mean outweighs any other rounding
_OF_THE_COUNT = ("wrong_count", "dropped_elements")
_ROUND = 0.02  # a fitted factor this near a round one is that


class _Observed:
    """One output of a trial, ready to be held against many formulas."""

    def __init__(self, trial: Trial, output: str, channels: int) -> None:
        self.trial, self.output = trial.around_worst(output, channels), output
        self.inputs, self._kept = Inputs(self.trial), slice(None)
        if (
            output in GRADIENT_SUMS and not trial.case.grouping.spans_batch
        ):  # a group may have thousands of them
            worst = (trial.measurement.outputs[output].index or (0,))[0] % trial.case.grouping.view[2]
            first = max(0, min(worst, self.trial.case.channels - channels))
            self._kept = slice(first, first + channels)
        self.got, self.exact = self.trial.got(output)[self._kept], self.trial.exact(output)[self._kept]
        self._format, allowance = (
            format_of(self.trial.arrays[output]),
            self.trial.allowance(output)[self._kept],
        )
        self._slack = (allowance - ulp(self.exact, self._format) / 2) * (_SOUND_RATIO / LIMIT)
        self._is_wrong = ~(np.abs(self.got - self.exact) <= allowance)
        self._is_wrong &= self.got != round_to(self.exact, self._format)  # a rightful inf

    def fits_closely(self, steps: Steps) -> bool:
        """Whether these steps leave no more than a sound kernel's error."""
        predicted = self.inputs.predict(steps, self.output)[self._kept]
        return bool((np.abs(self.got - predicted) <= ulp(predicted, self._format) / 2 + self._slack).all())

    def bits(self, steps: Steps) -> float | None:
        """How much of the error these steps foretell. None if the output contradicts them."""
        predicted, got = self.inputs.predict(steps, self.output)[self._kept], self.got
        # A formula need only account for nearly all of the error: its own element's, or the usual one.
        change = np.abs(predicted - self.exact)
        usual = self._slack * np.median((change / self._slack).mean(1)) if len(got) > 1 else 0
        tolerance = ulp(predicted, self._format) / 2 + self._slack + np.fmax(change, usual) / REMOVED
        matches = (np.abs(got - predicted) <= tolerance) & np.isfinite(predicted)
        if not np.isfinite(got).all():
            matches |= (got == round_to(predicted, self._format)) | (np.isnan(got) & np.isnan(predicted))
        wrong = self._is_wrong.sum(1)
        misses = (~matches).sum(1) > _MISSED_ELEMENTS * np.maximum(wrong, wrong.mean())
        if misses.sum() > _MISSED_CHANNELS * np.count_nonzero(wrong):
            return None
        # The side of a rounding boundary is one bit, and which of NaN, inf and -inf it is nearly two.
        sharpness = np.where(np.isfinite(got), np.fmax(1, np.log2(np.abs(got - self.exact) / tolerance)), 2)
        foretold = np.where(
            self._is_wrong & matches & ~(np.abs(got - self.exact) < tolerance), sharpness, 0
        ).sum(1)
        return float(np.minimum(foretold, _BITS_OF_A_CHANNEL)[~misses].sum())


class _Comparison:
    """A failing call, held against the variants for its shape."""

    def __init__(self, lab: Lab, trial: Trial, output: str) -> None:
        self._trial, self._output, m = trial, output, trial.measurement
        self._worst, self.observed = _Observed(trial, output, 1), _Observed(trial, output, 16)
        self.most_bits = _BITS_OF_A_CHANNEL * len(self.observed.got)
        self._others: dict[str, _Observed] = {}
        self.variants = variants(output, m.recipe, m.threads)
        names = lab.known_formulas(m)
        known = {v.name: v.steps for v in reversed(self.variants) if v.name in names}
        # A second defect shows on top of those that are known.
        self._backgrounds = [Steps()]
        if known and not self.observed.bits(background := reduce(or_, known.values())):
            self._backgrounds.append(background)

    def bits(self, variant: Variant) -> float:
        """0 unless the variant fits."""
        if variant.needs_negative_weight and self._worst.inputs.weight.min() >= 0:
            return 0
        # Any backward pass that is true to a wrong forward pass looks as though it worked from y.
        y = self._trial.measurement.outputs["y"]
        if variant.steps.xh_from_y and y.verdict == "wrong":
            return 0
        for index, background in enumerate(self._backgrounds):
            steps = background | variant.steps if index else variant.steps
            if self._worst.bits(steps) is not None and (bits := self.observed.bits(steps)):
                return 0 if self._spoils_what_is_right(variant) else bits
        return 0

    def allows(self, variant: Variant) -> bool:
        """Whether nothing contradicts it, alone or on top of the known defects."""
        return any(self.observed.bits(each | variant.steps) is not None for each in self._backgrounds)

    def _other(self, name: str) -> _Observed:
        if name not in self._others:
            self._others[name] = _Observed(self._trial, name, 16)
        return self._others[name]

    def _spoils_what_is_right(self, variant: Variant) -> bool:
        """Whether it predicts an error in y or an earlier output that has none, or fails its witness."""
        errors, step = self._trial.measurement.outputs, OUTPUTS[self._output].step
        witnesses = [
            n for n in self._judged() if (OUTPUTS[n].step < step or n == "y") and not errors[n].exceeds()
        ]
        if variant.witness:
            witnesses.append(variant.witness)
        return any(n not in self._judged() or self._other(n).bits(variant.steps) is None for n in witnesses)

    def _judged(self) -> list[str]:
        return [n for n in self._trial.arrays if self._trial.case.training or n not in RUNNING_STATISTICS]

    def outputs_matched(self, variant: Variant) -> int:
        return sum(self._other(name).bits(variant.steps) is not None for name in self._judged())

    def fitting(self, among: Iterable[Variant]) -> dict[Name, tuple[Variant, float]]:
        """By name, those that fit, with their bits."""
        found: dict[Name, tuple[Variant, float]] = {}
        for variant in among:
            if variant.name not in found and (bits := self.bits(variant)):
                found[variant.name] = variant, bits
        return found

    def named(self, names: Iterable[Name]) -> list[Variant]:
        wanted = set(names)
        return [variant for variant in (*self.variants, *_fitted(self.observed)) if variant.name in wanted]


def _is_affordable(recipe: Recipe) -> bool:
    """The gradient of a parameter needs all the rows of its group."""
    return recipe.elements // recipe.grouping.view[1] <= _LONGEST


def _compared(lab: Lab, symptom: Symptom, recipe: Recipe) -> _Comparison | None:
    """None unless the symptom shows on this input."""
    is_shown = recipe == symptom.recipe or symptom.seen_in(lab.measure(recipe))
    trial = lab.trial(recipe, symptom.output) if is_shown and _is_affordable(recipe) else None
    return _Comparison(lab, trial, symptom.output) if trial and symptom.seen_in(trial.measurement) else None


def _coefficients(observed: _Observed, *terms: np.ndarray) -> list[float]:
    """The factors by which these terms best add up to the output, to three digits. Empty if none do."""
    weights = 1 / observed.trial.allowance(observed.output).ravel()
    basis = np.column_stack([np.broadcast_to(term, observed.got.shape).ravel() * weights for term in terms])
    if len(basis) <= len(terms) or not (np.isfinite(basis).all() and np.isfinite(observed.got).all()):
        return []
    factors = np.linalg.lstsq(basis, observed.got.ravel() * weights, rcond=None)[0]
    return [float(f"{k:.3g}") for k in factors.round(4)]


def _fitted(observed: _Observed) -> Iterator[Variant]:
    """Variants whose factors are read off the output. Like any other, they must then hold on fresh inputs."""
    inputs, output, case = observed.inputs, observed.output, observed.inputs.case
    if output in RUNNING_STATISTICS and case.training:
        old, new = (inputs.predict(Steps(update=pick), output) for pick in (lambda *a: a[0], lambda *a: a[1]))
        if (found := _coefficients(observed, old, new)) and old.any():
            kept, step = found
            if abs(kept + case.momentum - 1) > _ROUND * case.momentum:
                words = f"at momentum {case.momentum:g} takes {kept:g} * old + {step:g} * batch"
                steps = Steps(update=lambda old, new, m: kept * old + step * new)
                yield Variant("momentum_convention", "running_update", words, steps)
    if output == "dx" and case.training:
        alone = inputs.predict(Steps(other_mode_backward=True), output)
        each_alone = Steps(through_variance=np.zeros_like), Steps(through_mean=np.zeros_like)
        terms = (inputs.predict(steps, output) - alone for steps in each_alone)
        if (found := _coefficients(observed, alone, *terms)) and abs(found[0] - 1) < _ROUND:
            _, a, b = found
            steps = Steps(through_mean=lambda t: a * t, through_variance=lambda t: b * t)
            if abs(a - b) < _ROUND * abs(a) and abs(a - 1) > _ROUND and a > 0:
                yield Variant("wrong_count", "dx", f"divides the sums in dx by {1 / a:.2g} times n", steps)
            elif max(abs(a - 1), abs(b - 1)) > _ROUND:
                factors = {"mean(dy)": a, "mean(dy * x_hat)": b}
                wrong = [f"{term} by {k:.3g}" for term, k in factors.items() if abs(k - 1) > _ROUND]
                words = f"multiplies {' and '.join(wrong)} in dx"
                yield Variant("gradient_formula", "dx", words, steps)
    if output in ("dweight", "dbias") and case.grouping.spans_batch:
        for words, steps in {
            "returns means for dweight and dbias, not sums": Steps(
                returned_dbias=lambda s: s / case.n, returned_dweight=lambda s: s / case.n
            ),
            "sums dy * y for dweight": Steps(dweight_term=lambda dy, *_: dy * inputs.y),
            "multiplies dweight by the weight": Steps(returned_dweight=lambda s: s * inputs.weight),
            "multiplies dweight and dbias by the weight": Steps(
                returned_dweight=lambda s: s * inputs.weight, returned_dbias=lambda s: s * inputs.weight
            ),
            "swaps dweight and dbias": Steps(
                returned_dbias=lambda s: inputs.predict(Steps(), "dweight"),
                returned_dweight=lambda s: total(inputs.dy),
            ),
        }.items():
            yield Variant("gradient_formula", "backward_sums", words, steps)


def _fresh(lab: Lab, symptom: Symptom) -> Iterator[Recipe]:
    """Other values of the same kind, in more channels if the failure stays."""
    own = symptom.recipe
    wider = lab.widened(own)
    model = wider if symptom.seen_in(lab.measure(wider)) else own
    return (model.but(seed=own.seed + step) for step in range(1, _FRESH_INPUTS + 1))


def _amplifying(lab: Lab, own: Recipe) -> Iterator[Recipe]:
    """Fresh inputs on which an error that takes a rare value is common: those near the smallest normal."""
    own, edge = lab.widened(own).but(seed=own.seed + 1), max(own.format.min_exponent, -24)
    yield from (own.but(weights="tiny"), own.but(scale=edge), own.but(gradient_scale=edge))


def _telling(lab: Lab, own: Recipe) -> Iterator[Recipe]:
    """Inputs on which formulas that agreed so far part ways: by values, by constants and by shape."""
    own = lab.widened(own).but(seed=own.seed + _FRESH_INPUTS + 1)
    moderate = own.but(scale=0, spread=0, gradient_scale=0, running="matching", period=0)
    yield moderate.but(values="normal", offset=0, weights="normal", gradient="offset")
    yield moderate.but(values="drifting", offset=FAR)
    yield own.but(momentum=0.3, running="matching")
    yield from (moderate.but(values="normal", offset=0, scale=s, eps=e) for s, e in ((-8, 1e-7), (-3, 0.03)))
    batch, channels, *image = own.shape
    if not image and not own.grouping.spans_batch:
        yield from (
            own.but(shape=(batch, channels + step * (own.groups or 1))) for step in (1, 3, 6, channels + 1)
        )
    if (
        not own.grouping.spans_batch and own.elements <= 4 * CHEAP
    ):  # far from any edge that the example is near
        yield with_row_count(own, 3 * own.rows // 2 + 6)
    if own.elements <= 4 * CHEAP:
        last = own.shape[-1] if image else batch
        for size in (last + 1, last + 3, last + 6, 2 * last + 1, 3 * last + 4):
            yield own.but(shape=(*own.shape[:-1], size) if image else (size, channels))
        yield from (own.but(shape=(size, channels, *image)) for size in (batch + 1, 3 * batch + 2))
    yield own.but(shape=(3, channels, *(2, 5, 7)[3 - len(image) :]))


def _proof(variant: Variant, symptom: Symptom, evidence: str) -> Proof:
    return Proof(
        variant.cause,
        evidence,
        mechanism=variant.key[1],
        stage=variant.stage,
        title=variant.title(symptom.recipe),
        remedy=variant.remedy,
        kind="precision" if variant.is_rounding else None,
        formula=variant,
        convention=variant.convention,
    )


def _again(lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
    """Whether the proved variant fits another symptom, or else another form of the same defect does."""
    proved, comparison = known.formula, _compared(lab, symptom, symptom.recipe)
    if not proved or not comparison:
        return None
    related = [v for v in (*comparison.variants, *_fitted(comparison.observed)) if v.key == proved.key]
    same = [
        v for v in related if v.words == proved.words and v.format in (proved.format, symptom.recipe.format)
    ]
    # A match outside the known conditions widens them, and one of many forms may match by luck.
    is_expected = proved.name in lab.known_formulas(symptom.measurement)
    for forms, needed in (
        (same, 1 if is_expected else _BITS_OF_A_CHANNEL),
        (related, 2 * _BITS_OF_A_CHANNEL),
    ):
        for variant in (v for v in forms if comparison.bits(v) >= min(needed, comparison.most_bits)):
            which = "That formula" if forms is same else f"One that {proved.described(symptom.recipe)}"
            model = f"{lab.op.with_article} that {variant.described(symptom.recipe)}"
            here = f"Here {symptom.output} matches {model}."
            return _proof(variant, symptom, f"{here} {which} also predicted the kernel on fresh inputs.")
    return None


def _narrowed(lab: Lab, symptom: Symptom, rivals: Sequence[Name]) -> Sequence[Name]:
    for recipe in _telling(lab, symptom.recipe):
        if len(rivals) < 2 or not lab.is_quick(recipe) or not _is_affordable(recipe):
            continue
        # On another shape a sound answer may come from other code, and so tells nothing.
        if recipe.n != symptom.recipe.n and not symptom.seen_in(lab.measure(recipe)):
            continue
        if trial := lab.trial(recipe, symptom.output):
            other = _Comparison(lab, trial, symptom.output)
            fitting = {v.name for v in other.named(rivals) if other.observed.bits(v.steps) is not None}
            # Where none fits, another defect has come in.
            rivals = [name for name in rivals if name in fitting] or rivals
    return rivals


def _holding_at_another_count(lab: Lab, symptom: Symptom, rivals: list[Variant]) -> list[Variant]:
    """On one shape, a wrong count or a cut may give the error of quite another fault, by coincidence."""
    own = symptom.recipe
    if not own.grouping.spans_batch or not any(v.cause in _OF_THE_COUNT for v in rivals):
        return rivals
    shape = list(own.shape)
    axis = max((0, *range(2, len(shape))), key=shape.__getitem__)
    shape[axis] += shape[axis] // 2 + 1
    longer = own.but(shape=tuple(shape))
    if not lab.is_quick(longer) or not (other := _compared(lab, symptom, longer)):
        return rivals
    same = other.fitting(other.named(v.name for v in rivals))
    if holding := [v for v in rivals if v.name in same]:
        return holding
    keys = {v.key for v in rivals}
    related = other.fitting(v for v in (*other.variants, *_fitted(other.observed)) if v.key in keys)
    return [
        v for v in rivals if v.cause not in _OF_THE_COUNT or any(v.key == k.key for k, _ in related.values())
    ]


def _eligible(lab: Lab, symptom: Symptom, every: list[Variant]) -> list[Variant]:
    """Those worth trying.

    What underflows to 0 matches many a wrong formula. But those are wrong at any scale, unless in eps.
    """
    if symptom.output in BACKWARD and symptom.recipe.n > CHEAP / 4:  # the others would have shown in y
        every = [v for v in every if v.stage in ("backward_sums", "dx")]
    if symptom.is_non_finite and not symptom.recipe.grouping.spans_batch and is_gone_in_fp32(lab, symptom):
        return [v for v in every if CAUSES[v.cause].kind == "precision"]
    unit = symptom.recipe.but(scale=0, spread=0, gradient_scale=0)
    if unit == symptom.recipe or not symptom.is_gone_in(lab.measure(unit)):
        return every
    return [v for v in every if CAUSES[v.cause].kind == "precision" or v.cause == "eps_handling"]


def _right_at_unit_scale(lab: Lab, symptom: Symptom, rivals: list[Variant]) -> list[Variant]:
    """Where the kernel is right on the same values at an ordinary scale, so must the formula be."""
    unit = symptom.recipe.but(scale=0, spread=0, gradient_scale=0)
    trial = lab.trial(unit, symptom.output) if rivals and unit != symptom.recipe else None
    if not trial or symptom.seen_in(trial.measurement):
        return rivals
    observed = _Observed(trial, symptom.output, 16)
    return [variant for variant in rivals if observed.bits(variant.steps) is not None]


def _holding_on_other_values(lab: Lab, symptom: Symptom, rivals: list[Variant]) -> list[Variant]:
    """Near mean 0 and std 1, many faulty formulas agree. A bug must foretell other ordinary values too."""
    own = lab.widened(symptom.recipe)
    ordinary = own.but(values="normal", offset=2, spread=0, gradient_scale=0, period=0, seed=own.seed + 1)
    for recipe in (ordinary.but(scale=2), ordinary.but(scale=-3, eps=0.03)):
        has_bug = any(not variant.is_rounding for variant in rivals)
        if has_bug and lab.is_quick(recipe) and (other := _compared(lab, symptom, recipe)):
            holding = {
                variant.name for variant in other.named(v.name for v in rivals) if other.allows(variant)
            }
            rivals = [variant for variant in rivals if variant.is_rounding or variant.name in holding]
    return rivals


def _by_formula(lab: Lab, symptom: Symptom) -> Outcome:
    first = _compared(lab, symptom, symptom.recipe)
    if not first:
        return None
    candidates = first.fitting(_eligible(lab, symptom, [*first.variants, *_fitted(first.observed)]))
    bits, inputs = dict.fromkeys(candidates, 0.0), 0
    for recipe in _fresh(lab, symptom):
        if bits and min(bits.values()) < _BITS_NEEDED and (fresh := _compared(lab, symptom, recipe)):
            fitting, inputs = fresh.fitting(fresh.named(bits)), inputs + 1
            bits = {name: bits[name] + fitting[name][1] for name in bits if name in fitting}
    for recipe in _amplifying(lab, symptom.recipe):
        if bits and max(bits.values()) < _BITS_NEEDED and (fresh := _compared(lab, symptom, recipe)):
            fitting = fresh.fitting(fresh.named(bits))
            inputs += bool(fitting)
            bits |= {name: bits[name] + more for name, (_, more) in fitting.items()}
    rivals = _narrowed(lab, symptom, [name for name in bits if bits[name] >= _BITS_NEEDED])
    left = _holding_at_another_count(lab, symptom, [candidates[name][0] for name in rivals])
    if not (left := _holding_on_other_values(lab, symptom, _right_at_unit_scale(lab, symptom, left))):
        return REFUTED
    variant = max(left, key=lambda v: (first.outputs_matched(v), first.observed.fits_closely(v.steps)))
    model = f"{lab.op.article.capitalize()} {lab.op.title} that {variant.described(symptom.recipe)}"
    evidence = f"{model} predicted {symptom.output} on {counted(inputs, 'fresh input')}."
    return _proof(variant, symptom, evidence)


FORMULA = Experiment(name="the known faulty formulas", run=_by_formula, confirm=_again)
