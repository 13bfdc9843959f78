"""The layer-by-layer pictures, each drawn on a given Axes."""

import math

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from bnaudit.floats.formats import FORMATS
from bnaudit.model.records import POLICIES, Assessment
from bnaudit.report.axes import legend_above, log_axis, series
from bnaudit.report.palette import LIGHT
from bnaudit.tracing.drift import STALL_LIMIT

_LOWEST_VARIANCE = 1e-12  # far below any usual eps; dead channels go on down to 1e-45


def _by_layer(
    ax: Axes, result: Assessment, label: str, curves: dict[str, list[float | None]], levels: dict[str, float]
) -> None:
    given = [value for curve in curves.values() for value in curve if value is not None]
    place = log_axis(ax, [*given, *levels.values()] or [1.0], label)
    numbers = range(1, len(result.layers) + 1)
    entries: dict[str, Artist] = {}
    for index, (name, curve) in enumerate(curves.items()):
        heights = [math.nan if value is None else place(value) for value in curve]
        (entries[name],) = ax.plot(numbers, heights, **series(index))
    for (name, level), dashes in zip(levels.items(), ("--", ":", "-."), strict=False):
        entries[name] = ax.axhline(place(level), color=LIGHT["muted"], linestyle=dashes, linewidth=1)
    for at, layer in zip(numbers, result.layers, strict=True):
        if layer.fragile and (layer.stalls or not layer.own_kernel_error):
            entries["at risk"] = ax.axvspan(at - 0.4, at + 0.4, color=LIGHT["heat1"], linewidth=0, zorder=0)
    ax.set(xlim=(0.4, len(numbers) + 0.6), xlabel="layer, in the order of the calls")
    legend_above(ax, entries)


def error(ax: Axes, result: Assessment) -> None:
    curves: dict[str, list[float | None]] = {"cast": [layer.cast_error for layer in result.layers]}
    levels = {}
    if result.dtype != "fp32":
        curves["kept fp32"] = [layer.kept_error for layer in result.layers]
        levels["limit"] = result.layers[0].limit
    _by_layer(ax, result, "relative error of y", curves, levels)


def offset(ax: Axes, result: Assessment) -> None:
    curves: dict[str, list[float | None]] = {
        "|mean|/std": [layer.offset for layer in result.layers],
        "largest |x|": [layer.largest for layer in result.layers],
    }
    _by_layer(ax, result, "worst channel", curves, {})


def variance(ax: Axes, result: Assessment) -> None:
    layers, fmt = result.layers, FORMATS[result.dtype]
    floor = min(_LOWEST_VARIANCE, *(layer.eps / 1000 for layer in layers if layer.eps), 1.0)
    smallest = [layer.smallest_running_var for layer in layers]
    curves: dict[str, list[float | None]] = {
        "largest": [layer.largest_running_var for layer in layers],
        "smallest": [None if value is None else max(value, floor) for value in smallest],
    }
    levels = {"eps": max(min(layer.eps for layer in layers), floor)}
    if fmt.name == "fp16":  # the other formats' limits are far off the scale
        levels |= {"fp16 overflows": fmt.largest, "fp16 subnormal": fmt.smallest_normal}
    _by_layer(ax, result, "running variance", curves, levels)


def stall(ax: Axes, result: Assessment) -> None:
    curve = [layer.stall_shift or None for layer in result.layers]
    _by_layer(ax, result, "standard deviations", {"widest gap": curve}, {"limit": STALL_LIMIT})


def drift(ax: Axes, result: Assessment) -> None:
    policies = [policy for policy in result.policies if policy.drift]
    policies = policies[1:] or policies  # fp32 is so far below that it would flatten the rest
    place = log_axis(
        ax, [value for policy in policies for value in policy.drift] or [1.0], "standard deviations"
    )
    entries: dict[str, Artist] = {}
    for policy in policies:
        style = series((list(POLICIES).index(policy.policy) - 1) % len(POLICIES))
        steps = range(1, len(policy.drift) + 1)
        (entries[policy.title],) = ax.plot(steps, [place(value) for value in policy.drift], **style)
    ax.set(xlabel="training step")
    legend_above(ax, entries)


PLOTS = {draw.__name__: draw for draw in (error, offset, variance, stall, drift)}
