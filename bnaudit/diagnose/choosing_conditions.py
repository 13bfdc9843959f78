"""The few conditions that hold wherever a defect showed, and that best tell apart where it did not."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bnaudit.cases.recipe import PLAIN_SHAPE, Recipe
from bnaudit.floats.arrays import Array
from bnaudit.floats.formats import FORMATS
from bnaudit.results.call_facts import (
    FLAGS,
    LAYOUT_FLAGS,
    OF_DTYPE,
    OF_DY,
    OF_VALUES,
    QUANTITIES,
    SIZES,
    Facts,
    facts_of,
)
from bnaudit.results.conditions import NO_POWER, Clause, Condition, Conditions

_DIVISORS = tuple(1 << exponent for exponent in range(1, 13))
_MOST_CLAUSES = 5  # that a user would still check
# An ordinary input meets a condition such as "the smallest std ≥ 1e-6". It is worth stating only if it
# clears this share of the cases that the other conditions leave.
_WORTH_STATING = 0.1
# Two alternatives can be found for nearly any cases by chance, so they must clear this share of what the
# other conditions leave, and this many neighbours.
_WORTH_ALTERNATIVES, _FEWEST_FOR_ALTERNATIVES = 0.25, 4
_ORDINARY = facts_of(Recipe(shape=PLAIN_SHAPE), 1)
_BEYOND_LUCK = 3  # cleared neighbours
_ROUTING = (
    *LAYOUT_FLAGS,
    "training",
    "half",
    "fp32",
    "all_half",
    "has_weight",
    "has_running",
    "size_one_axis",
)
_NEGLIGIBLE = 2.0**-6  # no one needs telling that an error takes values larger than this
_AXES = ("N", "C", "HW", "W", "groups", "K")  # a kernel may have code for one size of these
_IN_DTYPE = {name: facts_of(Recipe(name), 1) for name in FORMATS}
_EXACT = ("rank", "threads", "eps", "momentum")  # their thresholds are the values seen

Columns = dict[str, Array]


def columns(rows: Sequence[Facts]) -> Columns:
    table = np.array([list(row.values()) for row in rows], float).reshape(len(rows), len(_ORDINARY))
    return dict(zip(_ORDINARY, table.T, strict=True))


def _at_least(fact: str, lowest: float, margin: int) -> Condition:
    """The threshold is a power of two, as a kernel's own are."""
    power = 2.0 ** math.floor(math.log2(lowest))
    is_past = fact in SIZES and lowest > power > 2 and margin == 1
    return Condition(fact, ">" if is_past else "≥", power / margin)


def _at_most(fact: str, highest: float, margin: int) -> Condition:
    power = 2.0 ** math.ceil(math.log2(highest))
    if fact in SIZES and highest == 1:
        return Condition(fact, "=", 1)
    return Condition(fact, "<" if fact in SIZES and highest < power and margin == 1 else "≤", power * margin)


def true_of_all(shown: Columns, margin: int) -> Iterator[Condition]:
    """The tightest conditions that every row meets, the plainest first."""
    for fact, flag in FLAGS.items():
        for value in (1, 0):
            if flag[not value] and (shown[fact] == value).all():
                yield Condition(fact, "=", value)
    for fact in sorted(QUANTITIES, key=lambda fact: fact != "rank"):
        lowest, highest = float(shown[fact].min()), float(shown[fact].max())
        if fact in _EXACT:
            if lowest == highest and (fact == "rank" or not highest):
                yield Condition(fact, "=", lowest)
            yield from (Condition(fact, "≥", lowest), Condition(fact, "≤", highest))
            continue
        if lowest == highest and fact in _AXES and margin == 1:
            yield Condition(fact, "=", lowest)
        if (_NEGLIGIBLE if fact in OF_VALUES else 0) < lowest < math.inf:
            yield _at_least(fact, lowest, margin)
        if 0 < highest < math.inf:
            yield _at_most(fact, highest, margin)
    for fact in (fact for fact in SIZES if shown[fact].any()):
        remainders = shown[fact][:, None] % np.array(_DIVISORS)
        dividing = [d for d, every in zip(_DIVISORS, (remainders == 0).all(0), strict=True) if every]
        ragged = [d for d, every in zip(_DIVISORS, (remainders != 0).all(0), strict=True) if every]
        yield from (Condition(fact, "is a multiple of", divisor) for divisor in dividing[-1:])
        # Any size is no multiple of a larger number, which a threshold says better.
        yield from (Condition(fact, "is not a multiple of", d) for d in ragged[:1] if d < shown[fact].max())


def _alternatives(shown: Columns, margin: int) -> Iterator[Clause]:
    """Pairs of which every row meets one, and each of which is alone in some rows."""
    firsts = [Condition(fact, "=", value) for fact in _ROUTING for value in (1, 0) if FLAGS[fact][not value]]
    firsts += (Condition(fact, "≥", 16**power) for fact in ("n", "offset") for power in range(1, 5))
    for first in firsts:
        rest = ~first.holds(shown)
        if 2 <= rest.sum() <= len(rest) - 2:
            seconds = true_of_all({fact: column[rest] for fact, column in shown.items()}, margin)
            yield from (
                (first, c)
                for c in seconds
                if c.is_comparison
                and (~c.holds(shown)).sum() >= 2
                and (c.fact in OF_VALUES) <= (first.fact == "n")
            )


def holds(clause: Clause, table: Columns) -> Array:
    return np.asarray(np.logical_or.reduce([condition.holds(table) for condition in clause]))


class _Choice:
    """Clauses chosen one by one, each with the rows of both tables that it lets through."""

    def __init__(self, cleared: Columns, others: Columns, is_chancy: bool) -> None:
        self._tables, self._is_chancy = (cleared, others), is_chancy
        self.chosen: dict[Clause, list[Array]] = {}

    def left(self, without: Clause = ()) -> list[Array]:
        kept = [masks for clause, masks in self.chosen.items() if clause != without]
        everything = [np.ones(len(table["n"]), bool) for table in self._tables]
        return [np.logical_and.reduce(masks) for masks in zip(everything, *kept, strict=True)]

    def _beyond_luck(self, clause: Clause) -> int:
        """The neighbours that it must clear. A rounding error stays under the limit on some by chance."""
        first = clause[0]
        if first.relation == NO_POWER:  # which most sizes meet by chance
            return 2 * _BEYOND_LUCK if self._is_chancy else 2
        if not self._is_chancy or (first.fact in FLAGS and first.fact != "square"):
            return 1
        return _BEYOND_LUCK * (1 if first.is_comparison and first.fact != "square" else 2)

    def add(self, clauses: Iterable[Clause], fewest: int, most: int, least_share: float = 0) -> None:
        """Add up to `most` that each clear `fewest` more neighbours, or else many of the run's cases."""
        listed = list(clauses)
        near, far = (np.array([holds(c, table) for c in listed]) for table in self._tables)
        is_ordinary = np.array([any(condition.holds(_ORDINARY) for condition in c) for c in listed], bool)
        # But a ragged last block is the very clue that an engineer needs.
        is_ordinary &= np.array([self._is_chancy or c[0].is_comparison for c in listed], bool)
        is_of_values = is_ordinary & np.array([c[0].fact in OF_VALUES for c in listed], bool)
        needed = np.array([fewest and max(fewest, self._beyond_luck(c)) for c in listed])
        while listed and most and len(self.chosen) < _MOST_CLAUSES:
            near_left, far_left = self.left()
            near_gain, far_gain = (near_left & ~near).sum(1), (far_left & ~far).sum(1)
            share = (near_gain + far_gain) / max(near_left.sum() + far_left.sum(), 1)
            is_useful = (
                (near_gain >= needed) & (~is_ordinary | (share >= _WORTH_STATING)) & (share >= least_share)
            )
            # Such conditions say where an error is large enough to see, and one says that well enough.
            is_useful &= ~is_of_values | (
                (share >= 2 * _WORTH_STATING) & all(c[0].fact not in OF_VALUES for c in self.chosen)
            )
            if not is_useful.any():
                return
            # Either table counts as much as the other, however many rows it has.
            score = near_gain / max(near_left.sum(), 1) + far_gain / max(far_left.sum(), 1) + (near_gain > 0)
            best = int(np.argmax(np.where(is_useful & (score > _WORTH_STATING), score, -1)))
            if score[best] <= _WORTH_STATING or not is_useful[best]:
                return
            self.chosen[listed[best]], most = [near[best], far[best]], most - 1

    def drop_unconfirmed(self) -> None:
        """Keep only those for which some neighbour broke no other, and was cleared."""
        for clause in reversed(list(self.chosen)):
            if (self.left(clause)[0] & ~self.chosen[clause][0]).sum() < self._beyond_luck(clause):
                del self.chosen[clause]


def _was_tried(condition: Condition, cleared: Columns) -> bool:
    """Whether the failure went in each dtype that a condition rules out. fp32 may stand for fp64."""
    if condition.fact == "mixed":  # it takes a call that casts its parameters
        return bool((cleared["all_half"] * cleared["has_weight"]).any())
    if condition.fact not in OF_DTYPE:
        return True
    ruled_out = {name for name, facts in _IN_DTYPE.items() if not condition.holds(facts)}
    return all(
        np.logical_and.reduce([cleared[fact] == _IN_DTYPE[name][fact] for fact in OF_DTYPE]).any()
        for name in (ruled_out - {"fp64"} if "fp32" in ruled_out else ruled_out)
    )


def induced(
    shown: Columns, cleared: Columns, others: Columns, margin: int, *, effort: str, is_forward: bool = False
) -> Conditions:
    """`cleared` are neighbours of `shown` on which the failure went, and `others` are the run's cases.

    Thresholds are `margin` times further out than any row of `shown`. With `effort="quick"` no clause has
    alternatives. With "guess", one needs no cleared neighbour yet, as it is about to be tested.
    """

    def possible(clauses: Iterable[Clause]) -> Iterator[Clause]:
        """The forward pass never sees dy."""
        for clause in clauses:
            if all(_was_tried(c, cleared) and not (is_forward and c.fact in OF_DY) for c in clause):
                yield clause

    choice = _Choice(cleared, others, margin > 1)
    choice.add(possible((c,) for c in true_of_all(shown, margin)), int(effort != "guess"), _MOST_CLAUSES)
    if effort != "quick":
        # Only now, since a multiple and a threshold may say the same more sharply.
        uneven = (Condition(fact, NO_POWER, 2) for fact in SIZES)
        choice.add(((c,) for c in uneven if c.holds(shown).all()), 1, 1)
        fewest = 0 if effort == "guess" else _FEWEST_FOR_ALTERNATIVES
        choice.add(possible(_alternatives(shown, margin)), fewest, 1, _WORTH_ALTERNATIVES)
    if effort != "guess":
        choice.drop_unconfirmed()
    order = [*FLAGS, *QUANTITIES]
    return Conditions(tuple(sorted(choice.chosen, key=lambda clause: order.index(clause[0].fact))))
