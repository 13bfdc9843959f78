"""A watched run as one self-contained page."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from bnaudit.report.axes import legend_above, log_axis, series
from bnaudit.report.embedding import chart
from bnaudit.report.page import render
from bnaudit.report.palette import LIGHT
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.store.files import write_atomically
from bnaudit.store.watches import SUMMARY, WORST_CALL
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.watching import conclusion
from bnaudit.watching.records import WatchedLayer, WatchRecord

_NAMED = 3  # layers, which have the same colour in every picture; the rest are grey
_LONGEST_NAME = 22
Curve = Sequence[tuple[int, float]]  # steps, each with a figure


class _Picture(NamedTuple):
    heading: str
    caption: str
    label: str
    curve: Callable[[WatchedLayer], Curve]
    limits: Mapping[str, float]


def _drift(layer: WatchedLayer) -> Curve:
    """A watch of version 1 may have it only in its samples."""
    return (layer.drift and layer.drift.history) or [(each.step, each.drift) for each in layer.history]


_PICTURES = {
    "stall": _Picture(
        "Drift of the running statistics",
        "from an exact copy. It drops to 0 each time that the copy starts again on other channels.",
        "standard deviations",
        _drift,
        {"limit": STALL_LIMIT},
    ),
    "non_finite": _Picture(
        "Headroom",
        "The factor by which a norm's values could grow before one overflows.",
        "factor",
        lambda layer: [(s.step, s.headroom) for s in layer.history if s.headroom < math.inf],
        {"overflow": 1.0},
    ),
    "kernel": _Picture(
        "Error of each kernel",
        "in its worst output, against the exact answer for its own inputs.",
        "relative error",
        lambda layer: [(s.step, math.inf if s.error is None else s.error) for s in layer.history],
        {"broken": BROKEN_ABOVE},
    ),
    "input": _Picture(
        "|mean|/std of each input",
        "in the worst channel. Rounding the input costs more as this grows.",
        "|mean|/std",
        lambda layer: [(s.step, s.offset) for s in layer.history],
        {},
    ),
}


def _over_time(ax: Axes, picture: _Picture, record: WatchRecord, named: Sequence[str]) -> None:
    curves = {layer.name: [point for point in picture.curve(layer) if point[1]] for layer in record.layers}
    values = [value for curve in curves.values() for _, value in curve]
    place = log_axis(ax, [*values, *picture.limits.values()], picture.label)
    entries: dict[str, Artist] = {}
    for name in (name for name in dict.fromkeys((*named, *curves)) if curves.get(name)):
        finite = [(step, place(value)) for step, value in curves[name] if value < math.inf]
        grey = {"color": LIGHT["muted"], "linewidth": 0.6, "alpha": 0.4, "zorder": 1, "marker": "."}
        style = series(named.index(name)) if name in named else grey | {"markersize": 2}
        (line,) = ax.plot(
            *zip(*finite, strict=True) if finite else ([], []), **style, markevery=len(finite) // 16 + 1
        )
        short = name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
        entries.setdefault(repr(short) if name in named else "other layers", line)
    for label, limit in picture.limits.items():
        entries[label] = ax.axhline(limit, color=LIGHT["ink"], linestyle="--", linewidth=1)
    if steps := [step for curve in curves.values() for step, value in curve if value == math.inf]:
        (entries["NaN or inf"],) = ax.plot(
            steps, [place(math.inf)] * len(steps), "x", color=LIGHT["wrong"], markersize=7
        )
    for event in record.non_finite[:1]:
        if event.training or not record.steps["train"]:
            entries["first NaN or inf"] = ax.axvline(event.step, color=LIGHT["wrong"], linestyle=":")
    ax.set(xlabel="step")
    legend_above(ax, entries, columns=2)


def write_watch_report(record: WatchRecord, file: Path) -> None:
    found = conclusion.Conclusion(record)
    at_fault = [
        *(problem.layers[0] for problem in found.problems),
        *(n for p in found.problems for n in p.layers),
    ]
    named = list(dict.fromkeys([*at_fault, *(layer.name for layer in found.judged)]))[:_NAMED]
    kinds = dict.fromkeys([*(problem.kind for problem in found.harmful), "kernel", *_PICTURES])
    is_narrow = any(layer.dtype == "fp16" for layer in record.layers)  # nothing else comes near an overflow
    pictures = [
        (
            each.heading,
            each.caption,
            chart(partial(_over_time, picture=each, record=record, named=named), each.heading, (4.6, 3.2)),
        )
        for each in (_PICTURES[kind] for kind in kinds if kind != "non_finite" or is_narrow)
        if any(value for layer in record.layers for _, value in each.curve(layer))
    ]
    files = {"SUMMARY": SUMMARY, "WORST_CALL": WORST_CALL, "STALL_LIMIT": STALL_LIMIT}
    context = {"result": record, "found": found, "conclusion": conclusion, "pictures": pictures, **files}
    write_atomically(file, render("watch.html", "bnaudit.watching", **context))
