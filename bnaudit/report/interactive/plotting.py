"""`Run.plot`: the report's pictures for a notebook."""

from typing import Protocol

from matplotlib.axes import Axes

from bnaudit.cases.recipe import RANGES
from bnaudit.conclusion.common_cases import on_grid
from bnaudit.errors import InputError, NothingMeasuredError, choose, unknown
from bnaudit.report import maps, plots
from bnaudit.report.cells import EVERY_OUTPUT, Cell, outputs_in
from bnaudit.report.speed import timing_tables
from bnaudit.report.statistics import error_statistics
from bnaudit.report.trend import mean_bits
from bnaudit.results import Measurement, RunData, Target

_LARGEST = "The largest error, as a share of the output's size"


class _HasPlots(Protocol):
    @property
    def plot(self) -> "Plots": ...


class Plots:
    """A run's plots. Each method draws on `ax`, or on a new pyplot figure, and returns the Axes."""

    def __init__(self, data: RunData) -> None:
        self._data = data

    def ranges(self, *, ax: Axes | None = None) -> Axes:
        """The largest error of each path in each range."""
        results = [result for result in self._data.results if result.by_range]
        ranges = self._data.plan.ranges
        cells = [[Cell.of(result.by_range.get(name)) for name in ranges] for result in results]
        data = maps.HeatMap([str(result.target) for result in results], ranges, cells)
        _require(data, "cases")
        ax = _titled(ax, _LARGEST, rows=len(results))
        plots.heat_map(ax, data, "range", "")
        return ax

    def map(self, output: str = EVERY_OUTPUT, *, ax: Axes | None = None) -> Axes:
        """One path's largest error over |mean|/std and n."""
        target, _ = self._only_target(output)
        data = maps.offset_maps(self._data, [output]).get(target, {}).get(output)
        if not data:
            raise _lacks("map of |mean|/std and n")
        ax = _titled(ax, f"{target}, {_named(output)}\n{_LARGEST}")
        plots.heat_map(ax, data, "n, the values in each channel", "|mean|/std")
        return ax

    def magnitude(self, output: str = EVERY_OUTPUT, *, ax: Axes | None = None) -> Axes:
        """Each path's largest error over the magnitude of x."""
        self._check(output)
        data = maps.magnitude_map(self._data.by_target, output)
        _require(data, "series of magnitudes")
        ax = _titled(ax, f"{_LARGEST}: {_named(output)}", rows=len(data.rows))
        plots.heat_map(ax, data, "log2 of the scale of x", "")
        return ax

    def growth(self, *, ax: Axes | None = None) -> Axes:
        """The ratio against n on typical inputs: one path's outputs, or each of several paths' worst."""
        if len(self._measured()) > 1:
            rivals = {str(target): own for target, own in maps.worst_growth(self._data.by_target).items()}
            _require(rivals, "typical inputs at several n")
            ax = _titled(
                ax, "The worst output of each path, on the cases and outputs that all have", wide=True
            )
            plots.rival_growth(ax, rivals)
            return ax
        target, measurements = self._only_target()
        curves = maps.growth(measurements)
        _require(curves, "typical inputs at several n")
        ax = _titled(ax, str(target))
        plots.growth(ax, [n for curve in curves.values() for n in curve], curves)
        return ax

    def ulps(self, output: str = "y", range: str = "typical", *, ax: Axes | None = None) -> Axes:
        """The histogram of one path's errors in one output, in ULPs of each value."""
        target, measurements = self._only_target(output)
        chosen = choose("range", range, RANGES)
        statistics = error_statistics([m for m in on_grid(measurements) if m.recipe.range in chosen]).get(
            output
        )
        if not statistics or not statistics.shares:
            raise _lacks(f"finite {output} in the {range} range")
        ax = _titled(ax, f"{target}\n{output}, {range} range")
        plots.ulp_histogram(ax, statistics)
        return ax

    def speed(self, *, ax: Axes | None = None) -> Axes:
        """Each path's ratio against its time on the workloads, for one dtype and the passes that all have."""
        found = timing_tables(self._data)
        _require(found, "timings; sweep with --time, or time=True")
        if len({table.dtype for table in found}) > 1:
            raise InputError(f"this plot shows one dtype: use run.select(dtype={found[0].dtype!r}).plot")
        table = max(found, key=lambda table: len(table.paths))
        ax = _titled(ax, table.dtype, wide=True)
        plots.speed(ax, table)
        return ax

    def trend(self, *earlier: _HasPlots, ax: Axes | None = None) -> Axes:
        """Each path's mean ratio in the earlier runs and then in this one, on the cases they share."""
        runs = [*(run.plot._data for run in earlier), self._data]
        lines = {str(target): own for target in self._data.targets if (own := mean_bits(runs, target))}
        _require(lines, "case in common with the earlier runs")
        ax = _titled(ax, "", wide=True)
        plots.trend(ax, len(runs), lines)
        return ax

    def _check(self, output: str) -> None:
        known = [EVERY_OUTPUT, *outputs_in(self._data.measurements)]
        if output not in known:
            raise unknown("output", output, known)

    def _measured(self) -> list[tuple[Target, list[Measurement]]]:
        return [(target, group) for target, group in self._data.by_target.items() if on_grid(group)]

    def _only_target(self, output: str = EVERY_OUTPUT) -> tuple[Target, list[Measurement]]:
        measured = self._measured()
        _require(measured, "cases")
        if len(measured) > 1:
            raise InputError(
                f"this plot shows one path, dtype and params, and the run has {len(measured)}: "
                f"use, say, run.select{tuple(measured[0][0])!r}.plot"
            )
        self._check(output)
        return measured[0]


def _named(output: str) -> str:
    return "the worst output" if output == EVERY_OUTPUT else output


def _lacks(what: str) -> NothingMeasuredError:
    return NothingMeasuredError(f"nothing to plot: this run has no {what}")


def _require(data: object, what: str) -> None:
    if not data:
        raise _lacks(what)


def _titled(ax: Axes | None, title: str, *, rows: int = 0, wide: bool = False) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        size = (9 if rows or wide else 6, 1.1 + 0.27 * rows if rows else 3.8)
        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    plots.title(ax, title)
    return ax
