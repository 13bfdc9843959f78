"""What one choice costs, from two rows of the table of grades that differ in nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bnaudit.paths import siblings_of
from bnaudit.report.common_cases import shared
from bnaudit.report.grades import GradeRow, in_prose
from bnaudit.report.speed import timings
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import Grading, graded
from bnaudit.wording import relative, times

# Closer than these factors, two errors or two times count as the same. Times vary from run to run.
_SAME_ERROR, _SAME_TIME = 1.25, 1.33
_SHORTEST = 1e-3  # seconds; a shorter time is mostly that of the call itself, which CUDA events leave out


def _is_channels_last(first: GradeRow, second: GradeRow) -> bool:
    path = siblings_of(first.target.path).channels_last or first.target.path
    return (first.layout, second.layout, second.target.path) == ("contiguous", "channels_last", path)


def _is_persistent(first: GradeRow, second: GradeRow) -> bool:
    return (second.layout, second.target.path) == (first.layout, siblings_of(first.target.path).persistent)


def _is_fused(first: GradeRow, second: GradeRow) -> bool:
    def is_separate(row: GradeRow) -> bool:
        return bool(siblings_of(row.target.path).without_add_relu)

    return is_separate(first) and second.fused and not is_separate(second) and first.device == second.device


PERSISTENT = "Persistent mode"
# For two rows of one dtype and params: whether the second is the first with this choice made.
CHOICES: dict[str, Callable[[GradeRow, GradeRow], bool]] = {
    "Channels-last": _is_channels_last,
    PERSISTENT: _is_persistent,
    "Fusing the add and the ReLU": _is_fused,
}


@dataclass(frozen=True)
class Cost:
    """The second row against the first, on the layers, outputs and passes that they share."""

    first: GradeRow
    second: GradeRow
    workload: str  # on which the errors are furthest apart, to the second's harm if anywhere
    before: Grading
    after: Grading
    times: Sequence[float]  # the second's over the first's, on each thread count, from the least

    @classmethod
    def of(cls, first: GradeRow, second: GradeRow) -> "Cost | None":
        rows = {0: first.measurements, 1: second.measurements}
        before, after = (grouped(own, lambda m: m.series) for own in shared(rows).values())
        pairs = {name: (graded(own), graded(after[name])) for name, own in before.items()}
        pairs = {name: pair for name, pair in pairs.items() if not all(g.trouble for g in pair)}
        if not pairs:
            return None
        name = max(pairs, key=lambda name: _factor(*pairs[name]))
        if _factor(*pairs[name]) < _SAME_ERROR:
            name = min(pairs, key=lambda name: _factor(*pairs[name]))
        timed = timings(rows, backward=not (first.is_forward_only or second.is_forward_only))
        counts = timed[0].keys() & timed[1].keys() if len(timed) == len(rows) else ()
        seconds = [(timed[0][n].seconds, timed[1][n].seconds) for n in counts]
        shortest = 0 if first.device.startswith("cuda") and second.device.startswith("cuda") else _SHORTEST
        return cls(
            first,
            second,
            in_prose(name),
            *pairs[name],
            sorted(b / a for a, b in seconds if max(a, b) > shortest),
        )

    @property
    def factor(self) -> float:
        return _factor(self.before, self.after)

    @property
    def is_worse(self) -> bool:
        return self.factor >= _SAME_ERROR

    @property
    def is_clearly_faster(self) -> bool:
        return bool(self.times) and self.times[-1] * _SAME_TIME < 1

    def describe_error(self) -> str:
        if self.before.trouble or self.after.trouble:
            was, now = (g.trouble or relative(g.error) for g in (self.before, self.after))
            return f"{now} against {was} on {self.workload}"
        if 1 / _SAME_ERROR < self.factor < _SAME_ERROR:
            return "about the same error"
        figures = f"{relative(self.after.error)} against {relative(self.before.error)} on {self.workload}"
        if self.factor < 1 or not self.before.error:
            return f"a {'smaller' if self.factor < 1 else 'larger'} error ({figures})"
        return f"up to {times(self.factor)} the error ({figures})"

    def describe(self) -> str:
        if not self.times:
            return self.describe_error()
        least, most = self.times[0], self.times[-1]
        if least * _SAME_TIME >= 1 and most <= _SAME_TIME:
            return f"{self.describe_error()} and about the same time"
        span = times(most) if times(least) == times(most) else f"{least:.2g} to {times(most)}"
        return f"{self.describe_error()} and {span} the time"


def _factor(before: Grading, after: Grading) -> float:
    """The second error over the first. A fault counts as more than any error."""
    was, now = (1e300 if g.trouble else max(g.error or 0.0, 1e-300) for g in (before, after))
    return now / was


def pairs_for(choice: str, rows: Sequence[GradeRow]) -> list[tuple[GradeRow, GradeRow]]:
    return [(first, second) for first in rows for second in rows if CHOICES[choice](first, second)]


def cost_of(choice: str, rows: Sequence[GradeRow], preferred: GradeRow) -> Cost | None:
    """The costliest pair that has the preferred row's path, or else the costliest of all."""
    costs = [cost for pair in pairs_for(choice, rows) if (cost := Cost.of(*pair))]
    return max(
        costs, key=lambda c: (preferred.target in (c.first.target, c.second.target), c.factor), default=None
    )
