"""Which path is the most accurate, on the same layers and outputs, and which to use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bnaudit.conclusion.common_cases import on_grid, shared
from bnaudit.conclusion.path_names import title_of
from bnaudit.norms.outputs import OUTPUT_NAMES
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import Grading, largest_error, rounding_of

SAME = 1.25  # two errors within this factor count as equal


@dataclass(frozen=True)
class Entry:
    """One path, layout, dtype and params."""

    target: Target
    title: str
    error: Grading | None  # the largest on the layers of real networks; None where none was run
    error_in_y: Grading | None
    layers: frozenset[object]
    has_gradients: bool
    is_fused: bool
    bugs: tuple[str, ...]  # ids. For a user's kernel, those of every defect
    is_ranked: bool = False  # it did the same work as the others that are
    failing_share: float | None = None  # of the hard inputs that all those ran

    @property
    def size(self) -> float:
        """Its error as one number, to rank by."""
        return _size(self.error)


@dataclass(frozen=True)
class PathComparison:
    """The paths in one dtype."""

    dtype: str
    rounding: float | None  # the relative error of the exact y, once it is rounded to the dtype
    layers: int  # that the ranked paths ran
    entries: tuple[Entry, ...]
    shared_cases: int  # the hard inputs that the ranked paths all ran

    @property
    def rivals(self) -> list[Entry]:
        """Rounding the parameters is not charged to a kernel, so casting them could win only unfairly."""
        ranked = [entry for entry in self.entries if entry.is_ranked]
        return [entry for entry in ranked if entry.target.params == "fp32"] or ranked

    @property
    def most_accurate(self) -> Entry | None:
        return min(
            self.rivals,
            key=lambda e: (float(f"{e.size:.2g}"), len(e.bugs), e.failing_share or 0),
            default=None,
        )

    @property
    def recommended(self) -> Entry | None:
        """Of the most accurate that have no bug, the one that fails the fewest hard inputs."""
        usable = [entry for entry in self.rivals if not entry.bugs and not is_broken(entry)]
        equals = [entry for entry in usable if entry.size <= SAME * min(each.size for each in usable)]
        return min(equals, key=lambda entry: (entry.failing_share or 0, entry.size), default=None)

    @property
    def best_for_inference(self) -> Entry | None:
        """A path without a backward pass, if its y is clearly the most accurate."""
        if not (best := self.most_accurate):
            return None
        alike = [e for e in self.entries if (e.layers, e.is_fused) == (best.layers, best.is_fused)]
        least = min(_size(entry.error_in_y) for entry in alike if entry.is_ranked)
        better = (e for e in alike if not e.is_ranked and SAME * _size(e.error_in_y) < least)
        return min(better, key=lambda entry: _size(entry.error_in_y), default=None)

    def when_cast(self, entry: Entry) -> Entry | None:
        """The same path with its parameters cast."""
        twins = (e for e in self.entries if e.is_ranked and e.title == entry.title and e is not entry)
        return next(twins, None)


def is_broken(entry: Entry) -> bool:
    return bool(entry.error and entry.error.grade == "broken")


def _size(error: Grading | None) -> float:
    return float("inf") if not error or error.trouble else error.error or 0.0


def _rows(run: RunData, dtype: str) -> Iterator[tuple[Entry, list[Measurement]]]:
    for target in (target for target in run.targets if target.dtype == dtype):
        path, by_layout = run.path_info(target.path), grouped(run.counted(target), lambda m: m.recipe.layout)
        for layout in run.plan.workload_layouts(path):
            if not (ran := [m for m in by_layout.get(layout, ()) if not m.is_declined]):
                continue
            layers = _layers(ran)
            own = (root for root in run.root_causes if any(f.target == target for f in run.findings_of(root)))
            bugs = (r.id for r in own if path.is_kernel or (r.kind == "logic" and any(map(r.shows_in, ran))))
            entry = Entry(
                target,
                title_of(run, target.path, layout),
                largest_error(layers),
                largest_error(layers, ["y"]),
                frozenset((m.series, m.recipe.shape) for m in layers),
                has_gradients=any("dx" in m.outputs for m in layers or ran),
                is_fused=path.fused,
                bugs=tuple(bugs),
            )
            yield entry, ran


def _layers(measurements: Sequence[Measurement]) -> list[Measurement]:
    return [m for m in measurements if m.stage == "timing"]


def _compared(run: RunData, dtype: str) -> PathComparison | None:
    if not (rows := dict(_rows(run, dtype))):
        return None
    model = max(rows, key=lambda entry: (not entry.is_fused, entry.has_gradients, len(entry.layers)))
    work = model.is_fused, model.has_gradients, model.layers
    ranked = {e: own for e, own in rows.items() if (e.is_fused, e.has_gradients, e.layers) == work}
    given = [{name for m in _layers(own) for name in m.outputs} for own in ranked.values()]
    outputs = [name for name in OUTPUT_NAMES if all(name in own for own in given if own)]
    hard = shared({entry: on_grid(own) for entry, own in ranked.items()})
    entries = (
        replace(
            entry,
            error=largest_error(_layers(own), outputs),
            is_ranked=bool(model.layers),
            failing_share=sum(m.exceeds() for m in hard[entry]) / len(hard[entry]) if hard[entry] else None,
        )
        if entry in ranked
        else entry
        for entry, own in rows.items()
    )
    rounding = rounding_of([m for own in ranked.values() for m in _layers(own)])
    return PathComparison(dtype, rounding, len(model.layers), tuple(entries), len(hard[model]))


def compare_paths(run: RunData) -> tuple[PathComparison, ...]:
    dtypes = dict.fromkeys(kind.dtype for kind in run.kinds)
    return tuple(filter(None, (_compared(run, dtype) for dtype in dtypes)))
