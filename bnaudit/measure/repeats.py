"""Judging a case whose channels repeat. A copy with the same bits as the first needs no scoring."""

from functools import cached_property

from bnaudit.cases.case import Case, Conventions, Outputs, first_channels
from bnaudit.floats.arrays import Array, is_float, same_bits
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.measure.scorer import Scorer
from bnaudit.norms.outputs import OUTPUTS
from bnaudit.results import OutputError

_PIECE = 1 << 18  # elements that are compared at once


class RepeatScorer:
    """A Scorer that takes one copy of a case with a `width`. Its figures are those of the whole case."""

    def __init__(self, case: Case, conventions: Conventions) -> None:
        self._case, self._conventions, self._distinct = case, conventions, case.channels

    @cached_property
    def _whole(self) -> Scorer:
        return scorer_for(self._case.whole(), self._conventions)

    @cached_property
    def _one_copy(self) -> Scorer:
        return Scorer(self._case, self._conventions, width=self._case.width)

    def score(self, outputs: Outputs) -> dict[str, OutputError]:
        arrays = outputs.arrays
        if outputs.one_copy:
            return self._one_copy.score(arrays)
        if self._case.width:
            repeating = {name: a for name, a in arrays.items() if a is not None and self._repeats(name, a)}
            if len(repeating) == len(arrays):
                return self._one_copy.score(
                    {n: first_channels(a, self._distinct) for n, a in repeating.items()}
                )
        return self._whole.score(arrays)

    def _repeats(self, name: str, array: Array) -> bool:
        (batch, _, *image), width = self._case.x.shape, self._case.width
        shape = (width,) if OUTPUTS[name].per_channel else (batch, width, *image)
        if array.shape != shape or not is_float(array):
            return False
        samples = array if array.ndim > 1 else array[None]
        step = max(1, _PIECE // samples[0].size)
        pieces = (samples[start : start + step] for start in range(0, len(samples), step))
        return all(same_bits(piece[:, self._distinct :], piece[:, : -self._distinct]) for piece in pieces)
