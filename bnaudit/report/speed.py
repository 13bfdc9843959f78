"""The paths' times, on the layers and passes that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bnaudit.conclusion.common_cases import Name, shared
from bnaudit.conclusion.path_names import title_of
from bnaudit.report.cells import Cell
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.tally import grouped


@dataclass(frozen=True)
class Timing:
    seconds: float  # one call on each layer
    loss: Cell | None


@dataclass(frozen=True)
class TimedPath:
    target: Target
    name: str
    fused: bool
    timings: dict[int, Timing]  # by the number of threads


@dataclass(frozen=True)
class TimingTable:
    """The paths of one dtype that ran the same passes."""

    dtype: str
    passes: str
    layers: Sequence[tuple[int, ...]]
    threads: Sequence[int]
    paths: Sequence[TimedPath]


def _on_shared_layers(
    groups: Mapping[Name, Sequence[Measurement]], backward: bool
) -> dict[Name, list[Measurement]]:
    timed = {
        n: [m for m in own if m.seconds and ("dx" in m.outputs) == backward] for n, own in groups.items()
    }
    timed = {name: own for name, own in timed.items() if own}
    # A path that ran on fewer thread counts, as a GPU's does, must not take them from the others.
    result: dict[Name, list[Measurement]] = {name: [] for name in timed}
    for threads in sorted({m.threads for own in timed.values() for m in own}):
        on_these = {name: [m for m in own if m.threads == threads] for name, own in timed.items()}
        for name, own in shared({name: own for name, own in on_these.items() if own}).items():
            result[name] += own
    layers = [
        {m.recipe.shape for m in at}
        for own in result.values()
        for at in grouped(own, lambda m: m.threads).values()
    ]
    everywhere = set.intersection(*layers) if layers else set()
    kept = {name: [m for m in own if m.recipe.shape in everywhere] for name, own in result.items()}
    return {name: own for name, own in kept.items() if own}


def _by_threads(measurements: Sequence[Measurement]) -> dict[int, Timing]:
    groups = sorted(grouped(measurements, lambda m: m.threads).items())
    return {n: Timing(sum(m.seconds or 0.0 for m in own), Cell.over(own)) for n, own in groups}


def timing_tables(run: RunData) -> list[TimingTable]:
    """For each dtype, forward and backward; and forward alone, if some path has no backward pass."""
    timed = sorted(
        (m for m in run.measurements if m.stage == "timing"), key=lambda m: run.targets.index(m.target)
    )
    tables = []
    for dtype, group in grouped(timed, lambda m: m.recipe.dtype).items():
        rows = grouped(group, lambda m: (m.target, m.recipe.layout))
        both = _on_shared_layers(rows, backward=True)
        alone = _on_shared_layers(rows, backward=False)
        for passes, chosen in (
            ("forward and backward", both),
            ("forward", alone if alone.keys() - both.keys() else {}),
        ):
            if chosen:
                paths = [_timed_path(run, target, layout, own) for (target, layout), own in chosen.items()]
                layers = sorted({m.recipe.shape for own in chosen.values() for m in own})
                threads = sorted({n for path in paths for n in path.timings})
                tables.append(TimingTable(dtype, passes, layers, threads, paths))
    return tables


def _timed_path(run: RunData, target: Target, layout: str, measurements: Sequence[Measurement]) -> TimedPath:
    name = title_of(run, target.path, layout) + (", cast" if target.chosen_params == "cast" else "")
    return TimedPath(target, name, run.path_info(target.path).fused, _by_threads(measurements))
