"""Each of the report's pictures, drawn on a given Axes.

A user's Axes comes with the user's settings, so every text that may hold a name turns mathtext off itself.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bnaudit.norms.outputs import OUTPUT_NAMES
from bnaudit.report.axes import legend
from bnaudit.report.cells import TOP_BITS, Cell
from bnaudit.report.maps import HeatMap
from bnaudit.report.palette import DASHES, LIGHT, MARKERS, SERIES
from bnaudit.report.speed import TimingTable
from bnaudit.report.statistics import BIN_LABELS, ErrorStatistics
from bnaudit.results import LIMIT_BITS
from bnaudit.wording import compact, counted, number, printable

RATIO = "error ÷ what rounding explains"


def title(ax: Axes, text: str) -> None:
    ax.set_title(printable(text), parse_math=False, loc="left", fontsize="medium")


def heat_map(ax: Axes, data: HeatMap, across: str, down: str) -> None:
    ax.imshow(
        [[to_rgb(LIGHT[f"heat{loss.level}" if loss else "paper"]) for loss in row] for row in data.cells],
        aspect="auto",
    )
    for y, row in enumerate(data.cells):
        for x, loss in enumerate(row):
            if loss:
                ink = LIGHT["paper" if loss.level > 3 else "ink"]
                ax.text(x, y, loss.label(), ha="center", va="center", fontsize=8, color=ink)
    ax.set_xticks(range(len(data.columns)), data.columns)
    ax.set_yticks(range(len(data.rows)), [printable(str(name)) for name in data.rows], parse_math=False)
    ax.set(xlabel=across, ylabel=down)
    ax.set_xticks([x + 0.5 for x in range(len(data.columns) - 1)], minor=True)
    ax.set_yticks([y + 0.5 for y in range(len(data.rows) - 1)], minor=True)
    ax.grid(visible=False)
    ax.grid(which="minor", color=LIGHT["paper"], linewidth=1.5)
    ax.tick_params(which="both", length=0, labelsize=8)
    ax.spines[:].set_visible(False)


def _series(index: int) -> dict[str, Any]:
    """Series often coincide, so each also has its own dashes, and a hollow marker of its own."""
    return {
        "color": SERIES[index % len(SERIES)],
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4.5 + 1.7 * (index % 3),
        "fillstyle": "none",
    }


def _ratio_axis(ax: Axes) -> dict[str, Artist]:
    """Set up the y axis for log2 of the ratio. Returns the legend's entry for the sound band."""
    ticks = range(0, TOP_BITS + 1, 4)
    ax.set_yticks(ticks, ["≤1", *(compact(2**tick) for tick in ticks[1:-1]), f"≥{compact(2**TOP_BITS)}"])
    ax.set(ylim=(-0.7, TOP_BITS + 0.7), ylabel=RATIO)
    return {"sound": ax.axhspan(-0.7, LIMIT_BITS, color=LIGHT["heat0"], linewidth=0, zorder=0)}


def _growth_axes(ax: Axes, sizes: Sequence[int]) -> dict[str, Artist]:
    """Set up the axes for error against n. Returns the legend's entries for the slopes and the band."""
    low, high = min(sizes), max(sizes)
    band = _ratio_axis(ax)
    ax.set(xscale="log", xlim=(low / 1.3, high * 1.3), xlabel="n, the values that share a mean")
    ax.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 2, 5), numticks=12))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda n, _: compact(n)))
    ax.xaxis.set_minor_locator(NullLocator())
    slopes: dict[str, Artist] = {}
    for name, power, dashes in (("∝ n", 1.0, "-"), ("∝ √n", 0.5, ":")):
        rise = power * math.log2(high / low)
        (slopes[name],) = ax.plot([low, high], [0, rise], dashes, color=LIGHT["muted"], linewidth=0.7)
    return slopes | band


def growth(ax: Axes, sizes: Sequence[int], curves: Mapping[str, Mapping[int, Cell]]) -> None:
    """One path's outputs, on an axis that spans `sizes`."""
    guides = _growth_axes(ax, sizes)
    styles = OUTPUT_NAMES if curves.keys() <= set(OUTPUT_NAMES) else list(curves)
    lines = {output: _curve(ax, curve, styles.index(output)) for output, curve in curves.items()}
    legend(ax, {**lines, **guides})


def rival_growth(
    ax: Axes, curves: Mapping[str, Mapping[int, Cell]], label: str = "", **legend_placing: Any
) -> None:
    guides = _growth_axes(ax, [n for curve in curves.values() for n in curve])
    ax.set_xlabel(label or ax.get_xlabel())
    lines = {name: _curve(ax, curve, index) for index, (name, curve) in enumerate(curves.items())}
    legend(ax, {**lines, **guides}, **legend_placing)


def _curve(ax: Axes, losses: Mapping[int, Cell], series: int) -> Line2D:
    return ax.plot(list(losses), [loss.height for loss in losses.values()], **_series(series))[0]


def ulp_histogram(ax: Axes, statistics: ErrorStatistics) -> None:
    ax.bar(BIN_LABELS, statistics.histogram, color=SERIES[0])
    ax.set(yscale="log", ylim=(1e-7, 1.5), xlabel="error in ULPs of each value", ylabel="share of the values")
    ax.tick_params(axis="x", labelsize=8, labelrotation=45)


def speed(ax: Axes, table: TimingTable) -> None:
    """Plot the ratio against time. A line joins a path's timings, hollow on the fewest threads."""
    band = _ratio_axis(ax)
    entries: dict[str, Artist] = {}
    for index, timed_path in enumerate(table.paths):
        points = {n: (t.seconds * 1000, t.loss.height) for n, t in timed_path.timings.items() if t.loss}
        if points:
            style: dict[str, Any] = _series(index) | {"markersize": 7, "linewidth": 0.8}
            solid: dict[str, Any] = style | {"linestyle": "", "fillstyle": "full"}
            filled = [i for i, threads in enumerate(points) if threads != table.threads[0]]
            ax.plot(*zip(*points.values(), strict=True), **style)
            ax.plot(*zip(*points.values(), strict=True), **solid, markevery=filled)
            entries[timed_path.name] = Line2D([], [], **style)
    for threads in table.threads:
        fill: Any = "none" if threads == table.threads[0] else "full"
        entries[counted(threads, "thread")] = Line2D(
            [], [], ls="", marker="o", color=LIGHT["muted"], fillstyle=fill
        )
    ax.set(
        xscale="log", xlabel=f"ms, {table.passes}, on the {counted(len(table.layers), 'layer')} that all ran"
    )
    low, high = ax.get_xlim()
    ax.set_xlim(low / 1.25, high * 1.1)
    ax.xaxis.set_major_locator(
        LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else "all")
    )
    ax.xaxis.set_major_formatter(FuncFormatter(lambda ms, _: number(ms)))
    ax.xaxis.set_minor_locator(NullLocator())
    legend(ax, entries | band)


def trend(ax: Axes, runs: int, lines: Mapping[str, Mapping[int, float]], **legend_placing: Any) -> None:
    entries: dict[str, Artist] = {}
    for index, (name, bits) in enumerate(lines.items()):
        (entries[name],) = ax.plot(list(bits), list(bits.values()), clip_on=False, **_series(index))
    ax.set_xticks(range(runs), [str(position + 1) for position in range(runs)])
    ax.set(xlim=(-0.2, runs - 0.8), ylim=(0, None), xlabel="run", ylabel="geometric mean of the ratio")
    ax.yaxis.set_major_formatter(FuncFormatter(lambda height, _: number(2**height)))
    ax.grid(axis="y", color=LIGHT["rule"])
    legend(ax, entries, **legend_placing)
