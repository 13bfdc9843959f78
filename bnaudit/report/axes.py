"""Axes, legends and line styles that several pages' plots share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bnaudit.report.palette import MARKERS, SERIES
from bnaudit.wording import number, printable


def series(index: int) -> dict[str, Any]:
    return {"color": SERIES[index], "marker": MARKERS[index], "markersize": 3.5, "linewidth": 0.9}


def log_axis(ax: Axes, values: Sequence[float], label: str) -> Callable[[float], float]:
    """Fit the y axis to `values`. Returns what puts 0 and inf, which it cannot show, on its edges."""
    shown = [value for value in values if 0 < value < math.inf] or [1.0]
    low, high = min(shown) / 1.6, max(shown) * (1.6 if max(values) < math.inf else 10)
    ax.set(yscale="log", ylim=(low / 1.1, high * 1.1), ylabel=label)
    ax.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5), numticks=8))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    ax.yaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return lambda value: min(max(value, low), high)


def legend_above(ax: Axes, entries: dict[str, Artist], columns: int = 3) -> None:
    legend(
        ax,
        entries,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=4 if len("".join(entries)) < 40 else columns,
        columnspacing=1,
        borderaxespad=0.2,
    )


def legend(ax: Axes, entries: Mapping[str, Artist], **placing: Any) -> None:
    placing = placing or {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    labels = [printable(name) for name in entries]
    for text in ax.legend(list(entries.values()), labels, frameon=False, fontsize=10, **placing).get_texts():
        text.set_parse_math(False)
