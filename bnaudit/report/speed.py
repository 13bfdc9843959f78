"""Time beside accuracy, on ResNet-50's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bnaudit.report.cells import Cell
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.summary import grouped


@dataclass(frozen=True)
class Timing:
    seconds: float  # one forward and backward pass on each shape
    loss: Cell | None
    shapes: int


@dataclass(frozen=True)
class TimedPath:
    target: Target
    name: str
    fused: bool
    timings: dict[int, Timing]  # by the number of threads


class SoundnessCost(NamedTuple):
    """The fastest path that is not sound, and the fastest that is."""

    threads: int
    fast: TimedPath
    sound: TimedPath

    @property
    def factor(self) -> float:
        return self.sound.timings[self.threads].seconds / self.fast.timings[self.threads].seconds


@dataclass(frozen=True)
class TimingTable:
    """The paths of one dtype."""

    dtype: str
    shapes: Sequence[tuple[int, ...]]
    threads: Sequence[int]
    paths: Sequence[TimedPath]

    def finished(self, timed_path: TimedPath) -> dict[int, Timing]:
        """The timings over every shape. Others cannot be compared."""
        return {threads: t for threads, t in timed_path.timings.items() if t.shapes == len(self.shapes)}

    def cost(self) -> SoundnessCost | None:
        """What soundness costs on the fewest threads, if anything. Fused paths do more, so they stay out."""
        threads = self.threads[0]
        by_speed = sorted(
            (c for c in self.paths if not c.fused and threads in self.finished(c)),
            key=lambda c: c.timings[threads].seconds,
        )
        sound = [c for c in by_speed if (loss := c.timings[threads].loss) and loss.verdict == "sound"]
        return (
            SoundnessCost(threads, by_speed[0], sound[0]) if sound and sound[0] is not by_speed[0] else None
        )


def timing_tables(run: RunData) -> list[TimingTable]:
    timed = [m for m in run.measurements if m.stage == "timing" and m.seconds]
    by_dtype = grouped(sorted(timed, key=lambda m: run.targets.index(m.target)), lambda m: m.recipe.dtype)
    return [
        TimingTable(
            dtype,
            sorted({m.recipe.shape for m in group}),
            sorted({m.threads for m in group}),
            [
                _timed_path(run, target, layout, own)
                for (target, layout), own in grouped(group, lambda m: (m.target, m.recipe.layout)).items()
            ],
        )
        for dtype, group in by_dtype.items()
    ]


def _timed_path(run: RunData, target: Target, layout: str, measurements: Sequence[Measurement]) -> TimedPath:
    info = run.path_info(target.path)
    name = f"{target.path}, {layout}" if len(info.layouts) > 1 else target.path
    cast = target.chosen_params == "cast"
    return TimedPath(target, f"{name}, cast" if cast else name, info.fused, _timings(measurements))


def _timings(measurements: Sequence[Measurement]) -> dict[int, Timing]:
    timings = {}
    for threads, group in sorted(grouped(measurements, lambda m: m.threads).items()):
        shapes = grouped(group, lambda m: m.recipe.shape).values()
        seconds = sum(min(m.seconds or 0.0 for m in repeats) for repeats in shapes)
        timings[threads] = Timing(seconds, Cell.over(group), len(shapes))
    return timings
