"""Two sets of measurements, held against each other on the inputs that they share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from bnaudit.recipe import COUNTED_RANGES
from bnaudit.report.cells import Cell
from bnaudit.results import LIMIT, Measurement
from bnaudit.results.summary import grouped

GROWTH = 2.0  # a smaller change in the ratio comes and goes with the order of summation
_GRAVE = ("wrong", "crashed")

Key = Callable[[Measurement], Hashable]


@dataclass(frozen=True)
class Pairing:
    first: dict[str, Cell | None]  # by range
    second: dict[str, Cell | None]
    cases: int
    worse: int  # cases on which the second is worse than the first
    better: int
    typical: int  # cases in that range
    wrong: tuple[int, int]  # how many of those each side got wrong, or crashed on


def counted_cases(measurements: Iterable[Measurement], key: Key) -> dict[Hashable, Measurement]:
    return {
        key(m): m for m in measurements if m.verdict != "unsupported" and m.recipe.range in COUNTED_RANGES
    }


def pair_up(first: Iterable[Measurement], second: Iterable[Measurement], key: Key) -> Pairing:
    others = counted_cases(second, key)
    pairs = [(m, others[shared]) for shared, m in counted_cases(first, key).items() if shared in others]
    typical = [pair for pair in pairs if pair[0].recipe.range == "typical"]
    return Pairing(
        _by_range([a for a, _ in pairs]),
        _by_range([b for _, b in pairs]),
        cases=len(pairs),
        worse=sum(_is_worse(b, a) for a, b in pairs),
        better=sum(_is_worse(a, b) for a, b in pairs),
        typical=len(typical),
        wrong=(sum(a.verdict in _GRAVE for a, _ in typical), sum(b.verdict in _GRAVE for _, b in typical)),
    )


def _by_range(measurements: Sequence[Measurement]) -> dict[str, Cell | None]:
    ranges = grouped(measurements, lambda m: m.recipe.range)
    return {name: Cell.over(ranges.get(name, [])) for name in COUNTED_RANGES}


def _is_worse(this: Measurement, other: Measurement) -> bool:
    """A graver kind of fault; or else a worst ratio that is over the limit, and GROWTH times larger."""
    if this.verdict == "sound":
        return False
    shared = this.outputs.keys() & other.outputs.keys()
    (fault, ratio), (other_fault, other_ratio) = _harm(this, shared), _harm(other, shared)
    if fault or other_fault:
        return fault > other_fault
    return ratio > LIMIT and ratio > GROWTH * other_ratio


def _harm(measurement: Measurement, outputs: Iterable[str]) -> tuple[int, float]:
    errors = [measurement.outputs[name] for name in outputs]
    faulty = bool(measurement.fault) or any(error.fault for error in errors)
    return 2 if measurement.verdict == "crashed" else int(faulty), max((e.ratio for e in errors), default=0.0)
