"""The rule behind --strict."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from bnaudit.errors import InputError, choose
from bnaudit.outputs import OUTPUT_NAMES
from bnaudit.recipe import COUNTED_RANGES, RANGES
from bnaudit.results import LIMIT, Measurement, RunData


@dataclass(frozen=True)
class Strictness:
    limit: float = LIMIT
    outputs: tuple[str, ...] = OUTPUT_NAMES
    ranges: tuple[str, ...] = COUNTED_RANGES

    @classmethod
    def of(cls, limit: float | None = None, output: object = None, range: object = None) -> "Strictness":
        """The extreme range counts only when it is named."""
        if limit is not None and not 0 <= limit < math.inf:
            raise InputError(f"the limit must be a finite ratio of 0 or more, not {limit}")
        ranges = choose("range", range, RANGES) if range else COUNTED_RANGES
        return cls(LIMIT if limit is None else limit, choose("output", output, OUTPUT_NAMES), ranges)

    def failures(self, run: RunData, named: Collection[str] = ()) -> list[str]:
        """One line for each reason to fail. A path in `named` must have been measured in every dtype."""
        if not run.whole:
            return [
                "the run is incomplete"
                if not run.complete
                else "the run is one shard; merge the shards first"
            ]
        judged = {target: [m for m in group if self._judges(m)] for target, group in run.by_target.items()}
        lines = []
        for result in run.results:
            measurements = judged[result.target]
            if failing := [m for m in measurements if m.exceeds(self.limit, self.outputs)]:
                lines.append(
                    f"{result.target}: {len(failing)} of {len(measurements)} cases fail{self._worst(failing)}"
                )
                continue
            is_measured = any(group for t, group in judged.items() if t[:2] == (result.path, result.dtype))
            # One that was tried and declined everything fails too, named or not.
            if not is_measured and (result.path in named or run.by_target[result.target]):
                reason = result.reason or "it gives none of these outputs"
                lines.append(f"{result.target}: nothing measured: {reason}")
        return lines or ([] if any(judged.values()) else ["nothing was measured"])

    def _judges(self, m: Measurement) -> bool:
        has_output = m.verdict == "crashed" or bool(m.fault) or not m.outputs.keys().isdisjoint(self.outputs)
        return has_output and m.recipe.range in self.ranges

    def _worst(self, failing: list[Measurement]) -> str:
        ratios = [
            (m.outputs[name].ratio, name) for m in failing for name in self.outputs if name in m.outputs
        ]
        ratio, name = max(ratios, default=(0.0, ""))
        return (
            f", up to a ratio of {ratio:.3g} in {name} (limit {self.limit:g})" if ratio > self.limit else ""
        )
