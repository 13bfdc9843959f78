"""Judging a case whose channels repeat. A copy with the same bits as the first needs no scoring."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from bnaudit.arrays import Array, is_float, same_bits
from bnaudit.case import Case, Conventions
from bnaudit.measure.scorer import Scorer
from bnaudit.outputs import OUTPUTS
from bnaudit.results import OutputError

_PIECE = 1 << 18  # elements that are compared at once


class RepeatScorer:
    """A Scorer for inputs that repeat after `distinct` channels. Its figures are those of the whole case."""

    def __init__(self, case: Case, conventions: Conventions, distinct: int) -> None:
        self._case, self._conventions, self._distinct = case, conventions, distinct

    @cached_property
    def _whole(self) -> Scorer:
        return Scorer(self._case, self._conventions)

    @cached_property
    def _one_copy(self) -> Scorer:
        tensors = {name: self._first(tensor) for name, tensor in self._case.tensors().items()}
        return Scorer(replace(self._case, **tensors), self._conventions, width=self._case.channels)  # type: ignore[arg-type]

    def score(self, outputs: Mapping[str, Array | None]) -> dict[str, OutputError]:
        if self._distinct < self._case.channels:
            firsts = {
                name: self._first(a)
                for name, a in outputs.items()
                if a is not None and self._repeats(name, a)
            }
            if len(firsts) == len(outputs):
                return self._one_copy.score(firsts)
        return self._whole.score(outputs)

    def _first(self, array: Array) -> Array:
        return array[:, : self._distinct] if array.ndim > 1 else array[: self._distinct]

    def _repeats(self, name: str, array: Array) -> bool:
        shape = (self._case.channels,) if OUTPUTS[name].per_channel else self._case.x.shape
        if array.shape != shape or not is_float(array):
            return False
        samples = array if array.ndim > 1 else array[None]
        step = max(1, _PIECE // samples[0].size)
        pieces = (samples[start : start + step] for start in range(0, len(samples), step))
        return all(same_bits(piece[:, self._distinct :], piece[:, : -self._distinct]) for piece in pieces)
