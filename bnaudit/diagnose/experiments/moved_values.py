"""Proof by moving values: each must count alike wherever it stands, and for its own channel alone."""

import math

import numpy as np

from bnaudit.bounds.wrong_values import is_unwritten
from bnaudit.cases.case import Case
from bnaudit.cases.recipe import DENSE_LAYOUTS, SHARING_STRIDES, Recipe, Strides
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.error_pattern import wrong_tail
from bnaudit.diagnose.lab import Lab, Trial, as_rows, with_row_count, with_rows
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import CLEAR, Symptom
from bnaudit.floats.arrays import Array, decode, encode, format_of
from bnaudit.norms.outputs import BACKWARD, FULL_SIZE, GRADIENT_SUMS, MEANS, channel_of

# A response, as a share of the right one. Between these two it is neither absent nor there.
_ABSENT, _PRESENT = 0.05, 0.6
_FEWER_THAN_A_BLOCK = 3  # channels
_SEEDS = (1, 2)  # added to the symptom's own, for two fresh inputs


def _scaled_but_for(case: Case, name: str, channel: int) -> Case:
    """The case with all other channels of one tensor changed."""
    tensor = getattr(case, name)
    others = (np.arange(case.channels) != channel).reshape(-1, *[1] * max(tensor.ndim - 2, 0))
    values = decode(tensor)
    moved = values + 2 * np.abs(values) + 1  # each by 1 or more, since a single bias may be all that leaks
    return case.with_tensors({name: encode(np.where(others, moved, values), format_of(tensor))})


def leak(lab: Lab, symptom: Symptom) -> str:
    """The input whose other channels move the worst channel's output; empty if there is none."""
    recipe, output = symptom.recipe, symptom.output
    base = lab.trial(recipe, output) if recipe.channels > 1 and recipe.grouping.spans_batch else None
    if not base or not symptom.seen_in(base.measurement):
        return ""
    channel = channel_of(output, base.measurement.outputs[output].index)
    before, size = base.got(output)[channel], np.abs(base.around_worst(output, 1).exact(output)).max()

    def moves(case: Case) -> bool:
        trial = lab.trial(recipe, output, case)
        return bool(
            trial and np.nanmax(np.abs(trial.got(output)[channel] - before), initial=0) > _ABSENT * size
        )

    for name in base.case.tensors():
        if name in ("weight", "bias") and recipe.strides.parameters in SHARING_STRIDES:
            continue  # their channels are one value
        if moves(_scaled_but_for(base.case, name, channel)):
            return "" if moves(base.case) else name  # it may move with earlier calls alone
    return ""


def _fresh(lab: Lab, symptom: Symptom) -> list[Symptom]:
    """The symptom on two fresh, plain inputs; or nothing, unless both show it."""
    ordinary = plain(symptom.recipe).but(offset=min(symptom.recipe.offset, 2))
    seen = [symptom.seen_in(lab.measure(ordinary.but(seed=ordinary.seed + step))) for step in _SEEDS]
    return [s for s in seen if s] if all(seen) else []


def shows_in_few_channels(lab: Lab, symptom: Symptom) -> bool:
    """A slip in the index of a block takes more channels than the block has. A wrong order does not."""
    return bool(symptom.seen_in(lab.measure(with_row_count(symptom.recipe, _FEWER_THAN_A_BLOCK))))


def _by_other_channels(lab: Lab, symptom: Symptom) -> Outcome:
    fresh = _fresh(lab, symptom)
    if not fresh:
        return None
    if all(sources := [leak(lab, seen) for seen in fresh]):
        words = f"On two fresh inputs, {symptom.output} in one channel moves with {sources[0]} in the others."
        if sources[0] in ("x", "dy") and shows_in_few_channels(lab, fresh[0]):
            return Proof("stride_handling", words, "channels", title=CAUSES["channel_mixup"].title)
        return Proof("channel_mixup", words)
    return None if any(sources) else REFUTED


def _by_unwritten_tail(lab: Lab, symptom: Symptom) -> Outcome:
    """The same last elements are wrong on two fresh inputs, and hold nothing that was computed from them."""
    places = set()
    for seen in _fresh(lab, symptom):
        trial = lab.trial(seen.recipe, seen.output) if seen.is_gross else None
        place, is_wrong = wrong_tail(trial, seen.output) if trial else ("", np.empty(0))
        places.add(place if trial and place and _is_unwritten(trial, seen.output, is_wrong) else "")
    if len(places) == 1 and (place := places.pop()):
        words = f"On two fresh inputs, {symptom.output} is not computed for {place}, and is right elsewhere."
        title = f"The last elements of {symptom.output} are not computed"
        return Proof("dropped_elements", words, "tail", title=title)
    return None


def _is_unwritten(trial: Trial, output: str, is_wrong: Array) -> bool:
    inputs = (as_rows(tensor, trial.case) for tensor in trial.case.tensors().values())
    return is_unwritten(
        trial.got(output)[is_wrong], (t[is_wrong] for t in inputs if t.shape == is_wrong.shape)
    )


class _Spikes:
    """How an output responds when one value of one channel is made to outweigh the rest."""

    def __init__(self, lab: Lab, symptom: Symptom, seed: int) -> None:
        own = symptom.recipe
        self._recipe = recipe = plain(own).but(scale=-4, seed=own.seed + seed)
        self._lab, self._output = lab, symptom.output
        self._tensor = "dy" if symptom.output in BACKWARD else "x"
        self._channel = channel_of(symptom.output, symptom.error.index)
        image = recipe.n // recipe.shape[0]
        places = {"first": 0, "middle": recipe.n // 2, "first sample's last": image - 1, "last": recipe.n - 1}
        self.places = {name: place for place, name in {place: name for name, place in places.items()}.items()}
        values = lab.values(recipe)
        rows = {name: as_rows(getattr(values, name), values) for name in ("x", "dy")}
        if self._tensor == "dy":
            rows["x"][self._channel, list(places.values())] = 1 / 16  # so that every place counts alike
        self._values, self._rows = with_rows(values, x=rows["x"]), rows[self._tensor]
        self._base = lab.trial(recipe, self._output, self._values)

    def response(self, place: int) -> float:
        """The change in the output, as a share of the right one. NaN where there is none to compare."""
        rows, output, base = self._rows.copy(), self._output, self._base
        rows[self._channel, place] = math.sqrt(self._recipe.n) * (4 if self._tensor == "dy" else 1 / 4)
        trial = self._lab.trial(self._recipe, output, with_rows(self._values, **{self._tensor: rows}))
        if not base or not trial:
            return math.nan
        after, before = trial.from_row(self._channel, output, 1), base.from_row(self._channel, output, 1)
        changes = (
            after.got(output)[0] - before.got(output)[0],
            after.exact(output)[0] - before.exact(output)[0],
        )
        got, exact = (np.delete(change, place) if output in FULL_SIZE else change for change in changes)
        return float(np.sqrt(got @ got / (exact @ exact)))


def _by_spikes(lab: Lab, symptom: Symptom) -> Outcome:
    """A large value moves the output from one place of a channel, and not from another."""
    recipe, output = symptom.recipe, symptom.output
    strides = recipe.strides.of("dy" if output in BACKWARD else "x")
    if strides in SHARING_STRIDES or not (recipe.has_outlier or symptom.seen_in(lab.measure(plain(recipe)))):
        return None
    if strides not in DENSE_LAYOUTS and symptom.is_gone_in(lab.measure(recipe.but(strides=Strides()))):
        return None  # a value is missed too where the wrong stride steps over it
    first = _Spikes(lab, symptom, _SEEDS[0])
    responses = {name: first.response(place) for name, place in first.places.items()}
    absent = next((name for name, share in responses.items() if share < _ABSENT), None)
    present = next((name for name, share in responses.items() if share > _PRESENT), None)
    if absent and present and _Spikes(lab, symptom, _SEEDS[1]).response(first.places[absent]) < _ABSENT:
        words = f"On two fresh inputs, {output} responds to a large value in a channel's {present} place"
        return Proof("dropped_elements", f"{words}, and not in its {absent}.", "sums")
    return REFUTED


def _two_values(recipe: Recipe, order: str) -> Array:
    """Each channel has as many of +a as of -a, and one 0 if n is odd. Every partial sum is exact."""
    half = recipe.n // 2
    signs = np.tile([1.0, -1.0], half) if order == "alternating" else np.repeat([1.0, -1.0], half)
    return np.outer(1 + np.arange(recipe.channels) % 2, np.pad(signs, (0, recipe.n % 2)))


def _by_order(lab: Lab, symptom: Symptom) -> Outcome:
    """A faulty merge is right when all parts have one mean, and wrong on the same values sorted."""
    recipe, output = plain(symptom.recipe), symptom.output
    values = lab.values(recipe)
    mixed, apart = (
        lab.trial(recipe, output, with_rows(values, x=_two_values(recipe, order)))
        for order in ("alternating", "sorted")
    )
    seen = symptom.seen_in(apart.measurement) if apart else None
    if not (mixed and apart and seen and seen.capped_ratio > CLEAR and seen.is_gone_in(mixed.measurement)):
        return REFUTED
    # A sum that stalls in 16 bits, or drops values, spoils the mean too. It takes running_mean to see that.
    means = [apart.measurement.outputs[name] for name in MEANS if name in apart.arrays]
    if not means or any(error.exceeds() for error in means):
        return None
    words = f"On ±1, whose sums are exact, {output} is right while they alternate and wrong once sorted"
    return Proof("faulty_merge", f"{words}, though the mean stays right.", "statistics", stage="statistics")


def _has_other_channels(lab: Lab, symptom: Symptom) -> bool:
    return lab.op.spans_batch and symptom.recipe.channels > 1


def _has_sums(lab: Lab, symptom: Symptom) -> bool:
    return lab.op.spans_batch and (symptom.recipe.training or symptom.output in GRADIENT_SUMS)


def _may_merge(lab: Lab, symptom: Symptom) -> bool:
    own = symptom.recipe
    has_parts = own.training and own.n >= 4 and own.strides.x not in SHARING_STRIDES
    return lab.op.spans_batch and has_parts and symptom.output not in BACKWARD


UNWRITTEN_TAIL = Experiment(name="elements that are never written", run=_by_unwritten_tail)
# These three have been tried on seeded faults of batch norm alone.
OTHER_CHANNELS = Experiment(name="a mix-up of channels", applies=_has_other_channels, run=_by_other_channels)
SPIKES = Experiment(name="dropped elements", applies=_has_sums, run=_by_spikes)
ORDER = Experiment(name="a faulty merge", applies=_may_merge, run=_by_order)
