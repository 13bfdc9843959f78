"""Two ways of computing, held against each other on the inputs that they share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from bnaudit.recipe import COUNTED_RANGES
from bnaudit.report.cells import Cell
from bnaudit.results import Measurement
from bnaudit.results.case_errors import CaseErrors
from bnaudit.results.regression import BETTER, WORSE, Rule
from bnaudit.results.summary import grouped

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
    kinds = Counter(kind for pair in pairs for kind in _kinds_of_change(*pair))
    return Pairing(
        _by_range([a for a, _ in pairs]),
        _by_range([b for _, b in pairs]),
        cases=len(pairs),
        worse=kinds[WORSE],
        better=kinds[BETTER],
        typical=len(typical),
        wrong=(sum(a.verdict in _GRAVE for a, _ in typical), sum(b.verdict in _GRAVE for _, b in typical)),
    )


def _by_range(measurements: Sequence[Measurement]) -> dict[str, Cell | None]:
    ranges = grouped(measurements, lambda m: m.recipe.range)
    return {name: Cell.over(ranges.get(name, [])) for name in COUNTED_RANGES}


def _kinds_of_change(first: Measurement, second: Measurement) -> set[str]:
    """The regression rule, from one way of computing to another.

    Unlike two runs of one path, the two may offer different outputs and get different bits, as with cast
    parameters. Neither is a loss of accuracy, so only shared outputs count, and digests do not.
    """
    if first.verdict == second.verdict == "sound":
        return set()
    rule = Rule(outputs=tuple(name for name in first.outputs if name in second.outputs))
    return rule.kinds(replace(CaseErrors.of(first), digest=""), CaseErrors.of(second))
