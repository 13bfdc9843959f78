"""Proof by absorption. After a large term, an accumulator loses every term below its last digit.

So what is missing from such a sum counts the terms that share an accumulator, and the size of the terms
that go missing tells its format.
"""

from typing import NamedTuple

import numpy as np

from bnaudit.arrays import Array
from bnaudit.diagnose.arithmetic import balanced_integers, on_rows, unshared
from bnaudit.diagnose.causes import Outcome, RuledOut, proved
from bnaudit.diagnose.lab import CHEAP, Lab, with_channels
from bnaudit.diagnose.pattern import scatter
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import REMOVED, Symptom
from bnaudit.outputs import BACKWARD, MEANS
from bnaudit.recipe import Recipe, Strides
from bnaudit.results.conditions import Condition
from bnaudit.results.facts import facts_of

_SHORTEST_CHAIN = 24  # terms. A tree over any n loses fewer, and so few cannot take a sum past the limit
_LONG_ENOUGH = 4096  # values, for a first probe: even 128 lanes then have a chain to show
_LARGE = 2.0**14  # near the top of fp16, which leaves the most room beneath it
_NARROW_GAP = 12  # bits below the large term: lost in fp16 and bf16, and kept in fp32
_EXACT_IN_16_BITS = 128  # terms of ±1
_BEYOND_LUCK = 8  # channels
_SUM_NAMES = {
    "running_mean": "the mean",
    "running_var": "the variance",
    "dbias": "dbias",
    "dweight": "dweight",
}


class _Loss(NamedTuple):
    output: str
    terms: int  # that went missing
    of: int

    def __str__(self) -> str:
        return f"the sum for {_SUM_NAMES[self.output]} loses {self.terms:,} of its {self.of:,} terms"


def _sums_behind(output: str) -> tuple[str, ...]:
    if output in BACKWARD:
        return ("dbias",) if output == "dbias" else ("dweight", "dbias")
    return ("running_mean",) if output in MEANS else ("running_mean", "running_var")


def _probe(recipe: Recipe) -> Recipe:
    """A call that dispatches as this one does, and returns every sum."""
    running = "zero" if recipe.training else "initial"
    return unshared(plain(recipe)).but(weights="initial", running=running, frozen=(), seed=0)


def _lost_terms(lab: Lab, recipe: Recipe, output: str, gap: int, is_early: bool) -> float:
    """How many small terms the sum is short of, with a large one at its start or next to its end."""
    n, place, signs = recipe.n, 0 if is_early else recipe.n - 2, 1.0 - 2 * (np.arange(recipe.n) % 2)
    small = _LARGE * 2.0**-gap
    row: Array = np.full(n, small)
    row[place], row[-1] = _LARGE, -_LARGE  # they cancel, so that even a 16-bit result shows the loss
    if output == "running_var":
        row, small = signs * 2.0 ** -(gap // 2), 2.0 ** -(gap // 2 * 2)
        row[place : place + 2] = 1, -1
    tensors = {"dbias": {"x": signs, "dy": row}, "dweight": {"x": signs, "dy": row * signs}}.get(
        output, {"x": row}
    )
    trial = on_rows(lab, recipe, output, **{k: np.tile(v, (recipe.channels, 1)) for k, v in tensors.items()})
    if not trial or (output == "running_var" and trial.arrays[output].itemsize == 2):
        return 0.0
    error = trial.measurement.outputs[output]
    short = 0.0 if error.got is None or error.exact is None else (error.exact - error.got) / small
    return short if output in BACKWARD else short * n / recipe.momentum


def _loss(lab: Lab, recipe: Recipe, output: str, gap: int, least: float) -> _Loss | None:
    def measured() -> _Loss | None:
        early = _lost_terms(lab, recipe, output, gap, True)
        is_absorbed = least <= early <= 1.1 * recipe.n
        if not is_absorbed or not abs(_lost_terms(lab, recipe, output, gap, False)) < early / 2:
            return None
        return _Loss(output, min(round(early), recipe.n), recipe.n)

    return lab.once(("loss", recipe, output, gap), measured)


def _first_loss(lab: Lab, recipe: Recipe, outputs: tuple[str, ...], gap: int, least: float) -> _Loss | None:
    usable = (name for name in outputs if recipe.training or name in BACKWARD)
    return next(filter(None, (_loss(lab, _probe(recipe), name, gap, least) for name in usable)), None)


def _is_gone_on(lab: Lab, symptom: Symptom, largest: int, share: float, centre: int) -> bool:
    """Whether the error goes on integers, of which `share` are not at the centre."""
    recipe = unshared(plain(symptom.recipe))
    integers = balanced_integers(recipe, largest, share)
    # Sorted too, where sums stay exact: the parts of a channel then differ, which a faulty merge minds.
    for rows in (integers, np.sort(integers))[: 1 + bool(centre)]:
        trial = on_rows(lab, recipe, symptom.output, x=rows + centre, dy=integers[:, ::-1] + bool(centre))
        if not trial or not symptom.is_gone_in(trial.measurement):
            return False
    return True


def _has_two_summations(lab: Lab, own: Recipe, gap: int) -> bool:
    """Whether it sums in another way when channels are innermost. Each way is then a defect of its own."""
    if lab.path.compiles or not lab.takes_layout("contiguous"):
        return False
    base = Recipe(own.dtype, own.params, (8, 4, 16, 32))
    losses = (
        _first_loss(lab, recipe, ("running_mean",), gap, _SHORTEST_CHAIN)
        for recipe in (base, base.but(shape=(base.n, 4)), base.but(strides=Strides.uniform("channels_last")))
    )
    outer, *inner = (loss.terms if loss else 0 for loss in losses)
    return max(inner) > 2 * outer


def by_length(lab: Lab, symptom: Symptom) -> Outcome:
    own, output, gap = symptom.recipe, symptom.output, symptom.recipe.format.accumulator.precision + 1
    if own.n < _SHORTEST_CHAIN or symptom.is_non_finite or symptom.capped_ratio > own.n**2:
        return None
    short = lab.shorter(own, max(own.n // 8, 2))
    short = short.but(shape=with_channels(short.shape, min(own.channels, CHEAP // short.n)))
    # In a channel or two, a rounding that has nothing to do with n goes by luck.
    shorts = (short.but(seed=short.seed + k) for k in range(-(-_BEYOND_LUCK // short.channels)))
    if not (
        all(symptom.is_gone_in(lab.measure(each)) for each in shorts) and _is_gone_on(lab, symptom, 2, 1.0, 3)
    ):
        return RuledOut("rounding in long sums")
    trial = lab.trial(own, output) if output in ("y", "dx") else None
    if trial and scatter(trial.around_worst(output, 1), output, symptom.share / REMOVED) > 0:
        return RuledOut("rounding in long sums")  # which would spoil a whole channel alike
    # The gradients also rest on the forward sums, whose error may be too small to see there.
    sums = (*_sums_behind(output), *_sums_behind("y") * (output in ("dweight", "dx")))
    for probed in dict.fromkeys((lab.shorter(own, max(own.n // _LONG_ENOUGH, 1)), own)):
        if loss := _first_loss(lab, probed, sums, gap, _SHORTEST_CHAIN):
            break
    else:
        return RuledOut("rounding in long sums")
    if _loss(lab, _probe(probed), loss.output, _NARROW_GAP, _SHORTEST_CHAIN):
        return None  # the accumulator is narrow, which matters more than its length
    words = (
        f"After one large term, {loss}, and not when that term comes last. Here {output} is right once "
        f"the values are integers that add up exactly, and also at n = {short.n}."
    )
    is_innermost = facts_of(own, symptom.measurement.threads)["channels_innermost"]
    mechanism, title = "", ""
    if _has_two_summations(lab, own, gap):
        mechanism = "innermost" if is_innermost else "outer"
        how = "one accumulator when channels are innermost" if is_innermost else "a fixed number of lanes"
        title = f"Long sums run through {how}"
    scope = ((Condition("channels_innermost", "=", int(is_innermost)),),) * bool(mechanism)
    stage = "backward_sums" if loss.output in BACKWARD else "statistics"
    return proved(by_length, "serial_summation", words, mechanism, stage=stage, title=title, scope=scope)


def by_narrow_sums(lab: Lab, symptom: Symptom) -> Outcome:
    own, output = symptom.recipe, symptom.output
    loss = _first_loss(lab, own, _sums_behind(output), _NARROW_GAP, 1) if own.n >= 8 else None
    if not loss or not _is_gone_on(lab, symptom, 1, min(1, _EXACT_IN_16_BITS / own.n), 0):
        return RuledOut("sums in 16 bits")
    words = (
        f"After one term that is {2**_NARROW_GAP:,} times the rest, {loss}; in fp32 it would lose none. "
        f"Here {output} is right once the values are a few ±1, which add up exactly in 16 bits."
    )
    stage = "backward_sums" if loss.output in BACKWARD else "statistics"
    title = f"The {'backward' if loss.output in BACKWARD else 'forward'} sums are accumulated in 16 bits"
    return proved(by_narrow_sums, "low_precision_accumulation", words, stage, stage=stage, title=title)
