"""Proof by absorption. After a large term, an accumulator loses every term below its last digit.

So what is missing from such a sum counts the terms that share an accumulator, and the size of the terms
that go missing tells its format.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.diagnose.error_pattern import scatter
from bnaudit.diagnose.experiments.probes import balanced_integers, on_rows, unshared
from bnaudit.diagnose.lab import CHEAP, Lab, with_row_count
from bnaudit.diagnose.proof import REFUTED, Experiment, Outcome, Proof
from bnaudit.diagnose.simplify import plain
from bnaudit.diagnose.symptom import REMOVED, Symptom
from bnaudit.floats.arrays import Array
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, GRADIENT_SUMS, MEANS
from bnaudit.results.call_facts import facts_of
from bnaudit.results.conditions import Condition

_SHORTEST_CHAIN = 24  # terms. A tree over any n loses fewer, and so few cannot take a sum past the limit
_SHORTEST_PROBE = 8  # terms, among which a large one can stand first or last
_FEW_TERMS = 32  # small ones, which together are still below the last bf16 digit of the large one
_LONG_ENOUGH = 4096  # values, for a first probe: even 128 lanes then have a chain to show
_LARGE = 2.0**14  # near the top of fp16, which leaves the most room beneath it
_NARROW_GAP = 12  # bits below the large term: lost in fp16 and bf16, and kept in fp32
_KEPT_BITS = 3  # terms so many bits above those that an accumulator absorbs are added exactly
# Where blocks are summed first, a whole block must be below the last digit. A tree then loses a few blocks.
_BLOCK_BITS = (0, 4, 8, 12)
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


def _sums_behind(output: str, recipe: Recipe) -> tuple[str, ...]:
    """Those that can be probed, each by the output that shows it in a batch norm."""
    sums: tuple[str, ...] = ("running_mean",) if output in MEANS else ("running_mean", "running_var")
    if output in BACKWARD:
        is_apart = output not in GRADIENT_SUMS and not recipe.grouping.spans_batch
        sums = () if is_apart else ("dbias",) if output == "dbias" else ("dweight", "dbias")
    return tuple(name for name in sums if OPS[recipe.op].centred or name not in ("running_mean", "dbias"))


def _length(recipe: Recipe, output: str) -> int:
    return recipe.terms if output in GRADIENT_SUMS else recipe.n


def _evened(recipe: Recipe) -> Recipe:
    """With rows that ±1 fill in pairs, so that the normalised values are ±1 too."""
    is_odd = recipe.n % 2 and not recipe.grouping.spans_batch
    return recipe.but(shape=(*recipe.shape[:-1], recipe.shape[-1] + 1)) if is_odd else recipe


def _for_parameters(recipe: Recipe, output: str, terms: Array) -> dict[str, Array]:
    """Rows of x and dy that give each parameter's gradient these terms."""
    grouping = recipe.grouping
    signs = np.tile(1.0 - 2 * (np.arange(recipe.n) % 2), (recipe.rows, 1))
    dy = grouping.as_rows(grouping.from_parameters(terms))
    return {"x": signs, "dy": dy * signs if output == "dweight" else dy}


def _probe(recipe: Recipe) -> Recipe:
    """A call that dispatches as this one does, and returns every sum."""
    running = "zero" if recipe.training else "initial"
    return unshared(plain(recipe)).but(weights="initial", running=running, frozen=(), seed=0)


def _lost_terms(lab: Lab, recipe: Recipe, output: str, gap: int, place: int | None) -> float:
    """How many small terms the sum is short of, with a large one at this place or without any."""
    n, small = _length(recipe, output), _LARGE * 2.0**-gap
    row: Array = np.full(n, small)
    if place is not None:
        row[place], row[-1] = _LARGE, -_LARGE  # they cancel, so that even a 16-bit result shows the loss
    if output == "running_var":
        row, small = (1.0 - 2 * (np.arange(n) % 2)) * 2.0 ** -(gap // 2), 2.0 ** -(gap // 2 * 2)
        row[place:][:2] = 1, -1
    if output in BACKWARD:
        tensors = _for_parameters(recipe, output, np.tile(row, (recipe.channels, 1)))
    else:
        tensors = {"x": np.tile(row, (recipe.rows, 1))}
        if not recipe.grouping.spans_batch:
            return _lost_by_y(lab, recipe, output, tensors["x"], small)
    trial = on_rows(lab, recipe, output, **tensors)
    if not trial or (output == "running_var" and trial.arrays[output].itemsize == 2):
        return 0.0
    error = trial.measurement.outputs[output]
    short = 0.0 if error.got is None or error.exact is None else (error.exact - error.got) / small
    return short if output in BACKWARD else short * n / recipe.momentum


def _lost_by_y(lab: Lab, recipe: Recipe, output: str, x: Array, small: float) -> float:
    """The same where only y shows the statistics: the mean in a small value, the variance in a large one."""
    if not (trial := on_rows(lab, recipe, "y", x=x)):
        return 0.0
    few, n = trial.from_row(0, "y", 1), recipe.n
    got, exact, large = few.got("y")[0], few.exact("y")[0], int(x[0].argmax())
    if output == "running_mean":
        lost, step = (got - exact)[n // 2] * n / small / (exact[large] / _LARGE), 0.0
    else:
        per_share = 2 * n * (np.mean(x[0] ** 2) + recipe.eps) / small
        lost, step = (got[large] / exact[large] - 1) * per_share, recipe.format.unit_roundoff * per_share
    return float(lost) if lost > 4 * step else 0.0


def _loss(lab: Lab, recipe: Recipe, output: str, gap: int, least: float) -> _Loss | None:
    if not recipe.grouping.spans_batch:
        wide = recipe.but(dtype="fp32", params="fp32")  # a 16-bit y cannot show what an fp32 sum loses
        is_hidden = gap > _NARROW_GAP and output not in BACKWARD and recipe.format.itemsize == 2
        recipe = _evened(wide if is_hidden and lab.can_run(wide) else recipe)
    n = _length(recipe, output)

    def measured() -> _Loss | None:
        early = _lost_terms(lab, recipe, output, gap, 0) if n > 4 else 0
        # A few terms are lost in 16 bits even where the large one comes last, but not without it.
        controls = (
            (n - 2, None) if gap == _NARROW_GAP and output in BACKWARD and n <= _FEW_TERMS else (n - 2,)
        )
        losses = (abs(_lost_terms(lab, recipe, output, gap, place)) for place in controls)
        if not least <= early <= 1.1 * n or not any(lost < early / 2 for lost in losses):
            return None
        return _Loss(output, min(round(early), n), n)

    return lab.once(("loss", recipe, output, gap), measured)


def _first_loss(lab: Lab, recipe: Recipe, outputs: tuple[str, ...], gap: int, least: float) -> _Loss | None:
    usable = (name for name in outputs if recipe.training or name in BACKWARD)
    return next(filter(None, (_loss(lab, _probe(recipe), name, gap, least) for name in usable)), None)


def _is_gone_on(lab: Lab, symptom: Symptom, largest: int, share: float, centre: int) -> bool:
    """Whether the error goes on integers, of which `share` are not at the centre."""
    recipe = unshared(plain(symptom.recipe))
    if symptom.output in GRADIENT_SUMS and not recipe.grouping.spans_batch:
        terms = balanced_integers(recipe := _evened(recipe), largest, share, by_parameter=True) + bool(centre)
        trial = on_rows(lab, recipe, symptom.output, **_for_parameters(recipe, symptom.output, terms))
        return bool(trial and symptom.is_gone_in(trial.measurement))
    integers = balanced_integers(recipe, largest, share)
    # Sorted too, where sums stay exact: the parts of a channel then differ, which a faulty merge minds.
    for rows in (integers, np.sort(integers))[: 1 + bool(centre)]:
        trial = on_rows(lab, recipe, symptom.output, x=rows + centre, dy=integers[:, ::-1] + bool(centre))
        if not trial or not symptom.is_gone_in(trial.measurement):
            return False
    return True


def _has_two_summations(lab: Lab, own: Recipe, gap: int) -> bool:
    """Whether it sums in another way when channels are innermost. Each way is then a defect of its own."""
    if lab.path.compiles or not lab.takes_layout("contiguous") or not lab.op.spans_batch:
        return False
    base = Recipe(own.dtype, own.params, (8, 4, 16, 32))
    losses = (
        _first_loss(lab, recipe, ("running_mean",), gap, _SHORTEST_CHAIN)
        for recipe in (base, base.but(shape=(base.n, 4)), base.but(strides=Strides.uniform("channels_last")))
    )
    outer, *inner = (loss.terms if loss else 0 for loss in losses)
    return max(inner) > 2 * outer


def _by_length(lab: Lab, symptom: Symptom) -> Outcome:
    own, output, gap = symptom.recipe, symptom.output, symptom.recipe.format.accumulator.precision + 1
    n = _length(own, output)
    short = lab.shorter(own, max(n // 8, 2), output)
    short = with_row_count(short, min(short.rows, CHEAP // short.n or 1)) if short.elements > CHEAP else short
    # In a channel or two, a rounding that has nothing to do with n goes by luck.
    shorts = (short.but(seed=short.seed + k) for k in range(-(-_BEYOND_LUCK // short.rows)))
    if not (
        all(symptom.is_gone_in(lab.measure(each)) for each in shorts) and _is_gone_on(lab, symptom, 2, 1.0, 3)
    ):
        return REFUTED
    trial = lab.trial(own, output) if output in ("y", "dx") else None
    if trial and scatter(trial.around_worst(output, 1), output, symptom.share / REMOVED) > 0:
        return REFUTED  # which would spoil a whole channel alike
    # The gradients also rest on the forward sums, whose error may be too small to see there.
    sums = _sums_behind(output, own)
    if output in ("dweight", "dx"):
        sums += _sums_behind("y", own)
    lengths = dict.fromkeys((lab.shorter(own, max(n // _LONG_ENOUGH, 1), output), own))
    for bits, probed in product(_BLOCK_BITS, lengths):
        least = _SHORTEST_CHAIN << bits
        if least <= _length(probed, output) and (loss := _first_loss(lab, probed, sums, gap + bits, least)):
            break
    else:
        return None  # it acts as a long sum does, so that is not ruled out
    if _loss(lab, _probe(probed), loss.output, _NARROW_GAP, _SHORTEST_CHAIN):
        return None  # the accumulator is narrow, which matters more than its length
    kept = _loss(lab, _probe(probed), loss.output, gap - _KEPT_BITS, _SHORTEST_CHAIN)
    if kept and kept.terms > loss.terms / 2:
        return None  # so are the partial sums, if they lose terms that the accumulator keeps
    words = (
        f"After one large term, {loss}, and not when that term comes last. Here {output} is right once "
        f"the values are integers that add up exactly, and also with {_length(short, output)} terms."
    )
    is_innermost = facts_of(own, symptom.measurement.threads)["channels_innermost"]
    mechanism, title = "", ""
    if _has_two_summations(lab, own, gap):
        mechanism = "innermost" if is_innermost else "outer"
        title = (
            "Long sums lose digits, since they use one accumulator for each channel" if is_innermost else ""
        )
    scope = ((Condition("channels_innermost", "=", int(is_innermost)),),) if mechanism else ()
    stage = "backward_sums" if loss.output in BACKWARD else "statistics"
    if not lab.op.spans_batch:  # the sums across rows are other code than those along them
        mechanism = stage
        if loss.output in BACKWARD:
            title = "The sums for dweight and dbias lose digits, since they use too few accumulators"
    return Proof("serial_summation", words, mechanism, stage=stage, title=title, scope=scope)


def _by_narrow_sums(lab: Lab, symptom: Symptom) -> Outcome:
    own, output = symptom.recipe, symptom.output
    n = _length(own, output)
    needs_rows = n < _SHORTEST_PROBE and _sums_across_rows(lab, symptom)
    probed = with_row_count(own, 2 * _SHORTEST_PROBE * own.rows // n) if needs_rows else own
    is_long_enough = _length(probed, output) >= _SHORTEST_PROBE
    loss = _first_loss(lab, probed, _sums_behind(output, own), _NARROW_GAP, 1) if is_long_enough else None
    if (
        not loss and n > _EXACT_IN_16_BITS and not own.grouping.spans_batch
    ):  # so many stall with no large term
        short = lab.shorter(own, n // _EXACT_IN_16_BITS, output)
        loss = _first_loss(lab, short, _sums_behind(output, own), _NARROW_GAP, 1)
    if not loss or not _is_gone_on(lab, symptom, 1, min(1, _EXACT_IN_16_BITS / n), 0):
        return REFUTED
    words = (
        f"After one term that is {2**_NARROW_GAP:,} times the rest, {loss}; in fp32 it would lose none. "
        f"Here {output} is right once the values are a few ±1, which add up exactly in 16 bits."
    )
    stage = "backward_sums" if loss.output in BACKWARD else "statistics"
    direction = "backward" if loss.output in BACKWARD else "forward"
    title = f"The sums of the {direction} pass are accumulated in 16 bits"
    return Proof("low_precision_accumulation", words, stage, stage=stage, title=title)


def _is_long_enough(lab: Lab, symptom: Symptom) -> bool:
    n = _length(symptom.recipe, symptom.output)
    return n >= _SHORTEST_CHAIN and not symptom.is_non_finite and symptom.capped_ratio <= n**2


def _sums_across_rows(lab: Lab, symptom: Symptom) -> bool:
    return symptom.output in GRADIENT_SUMS and not symptom.recipe.grouping.spans_batch


LONG_SUMS = Experiment(name="rounding in long sums", applies=_is_long_enough, run=_by_length)
# A sum that has stalled looks as though its last terms were dropped.
NARROW_SUMS = Experiment(name="sums in 16 bits", run=_by_narrow_sums, goes_first=_sums_across_rows)
