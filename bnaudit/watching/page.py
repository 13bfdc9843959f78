"""A watched run as one self-contained page."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from bnaudit.report.axes import legend_above, log_axis, series
from bnaudit.report.embedding import chart
from bnaudit.report.page import render
from bnaudit.report.palette import LIGHT
from bnaudit.store.files import write_atomically
from bnaudit.store.watches import SUMMARY, WORST_CALL
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.watching.records import Sample, WatchedLayer
from bnaudit.watching.result import WatchResult

_NAMED = 3  # layers in each picture; the rest are grey
_LONGEST_NAME = 28
Figure = Callable[[Sample], float]


def _error(sample: Sample) -> float:
    return math.inf if sample.error is None else sample.error


# A heading, a caption, the axis, the figure, and whether less is worse.
_PICTURES: tuple[tuple[str, str, str, Figure, bool], ...] = (
    ("Error", "of the worst output. NaN is at the top.", "relative error", _error, False),
    (
        "|mean|/std",
        "of the worst channel. A variance loses digits as it grows.",
        "|mean|/std",
        lambda s: s.offset,
        False,
    ),
    ("Headroom", "How far values may grow before one overflows.", "factor", lambda s: s.headroom, True),
    (
        "Drift",
        f"of the running statistics from an exact copy. The limit is {STALL_LIMIT}.",
        "standard deviations",
        lambda s: s.drift,
        False,
    ),
)


def _over_time(
    ax: Axes, layers: Sequence[WatchedLayer], label: str, figure: Figure, least_first: bool
) -> None:
    curves = {layer.name: [(s.step, figure(s)) for s in layer.history if figure(s)] for layer in layers}
    curves = {name: curve for name, curve in curves.items() if curve}
    place = log_axis(ax, [value for curve in curves.values() for _, value in curve], label)
    ranked = sorted(curves, key=lambda name: min(v if least_first else -v for _, v in curves[name]))
    entries: dict[str, Artist] = {}
    for index, name in enumerate(ranked):
        steps, values = zip(*curves[name], strict=True)
        style = (
            series(index)
            if index < _NAMED
            else {"color": LIGHT["muted"], "linewidth": 0.5, "alpha": 0.4, "zorder": 1}
        )
        (line,) = ax.plot(steps, list(map(place, values)), **style)
        short = name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
        entries.setdefault(repr(short) if index < _NAMED else "the others", line)
    ax.set(xlabel="step")
    legend_above(ax, entries, columns=2)


def write_watch_report(result: WatchResult, file: Path) -> None:
    layers = result.judged
    pictures = [
        (
            heading,
            caption,
            chart(
                partial(_over_time, layers=layers, label=label, figure=figure, least_first=least),
                heading,
                (5.4, 2.9),
            ),
        )
        for heading, caption, label, figure, least in _PICTURES
        if any(figure(sample) for layer in layers for sample in layer.history)
    ]
    context = {"result": result, "pictures": pictures, "SUMMARY": SUMMARY, "WORST_CALL": WORST_CALL}
    write_atomically(file, render("watch.html", "bnaudit.watching", STALL_LIMIT=STALL_LIMIT, **context))
