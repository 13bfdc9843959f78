"""Judging a case whose channels or samples repeat. A copy with the first one's bits needs no scoring."""

from collections.abc import Callable
from functools import cached_property

from bnaudit.cases.case import Case, Conventions, Outputs
from bnaudit.floats.arrays import Array, is_float, same_bits
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.measure.scorer import Scorer
from bnaudit.norms.ops import grouping
from bnaudit.norms.outputs import OUTPUTS, SAVED_STATISTICS
from bnaudit.results import OutputError

_PIECE = 1 << 18  # elements that are compared at once


def _repeats(rows: Array, period: int) -> bool:
    """Along its second axis."""
    later, earlier = rows[:, period:], rows[:, :-period]
    if len(rows) == 1:
        later, earlier = later[0], earlier[0]
    step = max(1, _PIECE // later[0].size)
    return all(same_bits(later[i : i + step], earlier[i : i + step]) for i in range(0, len(later), step))


class RepeatScorer:
    """A Scorer that takes one copy of a case with a `width`. Its figures are those of the whole case."""

    def __init__(self, case: Case, conventions: Conventions, whole: Callable[[], Case] | None = None) -> None:
        self._case, self._conventions = conventions.as_received(case), conventions
        self._whole_case = whole or case.whole

    @cached_property
    def _whole(self) -> Scorer:
        return scorer_for(self._conventions.as_received(self._whole_case()), self._conventions)

    @cached_property
    def _one_copy(self) -> Scorer:
        return scorer_for(self._case, self._conventions, width=self._case.width)

    def score(self, outputs: Outputs) -> dict[str, OutputError]:
        if outputs.one_copy:
            return self._one_copy.score(outputs.arrays)
        if self._case.width:
            firsts = {name: self._first_copy(name, array) for name, array in outputs.arrays.items()}
            if all(first is not None for first in firsts.values()):
                return self._one_copy.score(firsts)
        return self._whole.score(outputs.arrays)

    def _first_copy(self, name: str, array: Array | None) -> Array | None:
        """None unless all the others have its bits."""
        case, axis = self._case, self._case.grouping.independent_axis
        if array is None or not is_float(array):
            return None
        if not OUTPUTS[name].per_channel:
            shape, period = case.whole_shape, case.x.shape[axis]
        elif case.grouping.spans_batch or name in SAVED_STATISTICS:
            rows = grouping(case.op, case.whole_shape, case.groups, case.training).rows
            shape, period, axis = (rows,), case.rows, 0
        else:  # a sum over the samples
            return array
        along = array if axis else array[None]
        if array.shape != shape or not _repeats(along, period):
            return None
        return array[:, :period] if axis else array[:period]
