"""The report's line and scatter plots, ready to embed. Its heat maps and histograms are tables."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from markupsafe import Markup

from bnaudit.report import plots
from bnaudit.report.embedding import SIZE, embed, new_figure, styled
from bnaudit.report.maps import growth, growth_with_terms
from bnaudit.report.trend import mean_bits
from bnaudit.results import RunData, Target

# In inches. Margins are set by hand, since finding them draws each figure twice.
_LEFT, _BOTTOM, _TOP, _LEGEND_LINE = 0.82, 0.52, 0.08, 0.21
_HALF_WIDTH_LETTERS = 25


def growth_charts(run: RunData) -> dict[Target, Markup]:
    """Each target's chart of error against n, all on the same scales."""
    curves = {target: own for target, group in run.by_target.items() if (own := growth(group))}
    sizes = [n for own in curves.values() for curve in own.values() for n in curve]
    drawn = {}
    with styled():
        for target, own in curves.items():
            figure = new_figure(fit=False)
            figure.subplots_adjust(_LEFT / SIZE[0], _BOTTOM / SIZE[1], 0.69, 1 - _TOP / SIZE[1])
            plots.growth(figure.add_subplot(), sizes, own)
            drawn[target] = embed(figure, f"The ratio against n by {' '.join(target)}")
    return drawn


def terms_charts(run: RunData) -> dict[Target, Markup]:
    """For each dtype and params, the error of the parameters' gradients against their number of terms."""
    drawn = {}
    for kind in run.kinds:
        curves = {
            t.path: curve
            for t, group in run.by_target.items()
            if t.kind == kind and (curve := growth_with_terms(group))
        }
        if curves:
            draw = partial(plots.rival_growth, curves=curves, label="terms in a parameter's gradient")
            drawn[kind] = _legend_below(
                draw, f"The ratio against the terms in {kind.describe_kind()}", list(curves), more=3
            )
    return drawn


def trend_charts(runs: Sequence[RunData], targets: Sequence[Target]) -> dict[str, Markup]:
    by_dtype: dict[str, dict[str, dict[int, float]]] = {}
    for target in targets:
        if bits := mean_bits(runs, target):
            by_dtype.setdefault(target.dtype, {})[str(target)] = bits
    return {
        dtype: _legend_below(
            partial(plots.trend, runs=len(runs), lines=lines),
            f"The mean ratio in {dtype} in each run",
            list(lines),
        )
        for dtype, lines in by_dtype.items()
    }


def _legend_below(draw: Callable[..., None], description: str, names: Sequence[str], more: int = 0) -> Markup:
    """Draw a chart with room beneath it for a legend of `names`, and `more` short entries."""
    columns = 2 if max(map(len, names)) <= _HALF_WIDTH_LETTERS else 1
    below = math.ceil((len(names) + more) / columns) * _LEGEND_LINE + 0.15
    height = SIZE[1] - 0.5 + below
    with styled():
        figure = new_figure((SIZE[0], height), fit=False)
        figure.subplots_adjust(_LEFT / SIZE[0], (_BOTTOM + below) / height, 0.97, 1 - _TOP / height)
        corner = {"bbox_to_anchor": (0.02, below / height), "bbox_transform": figure.transFigure}
        draw(figure.add_subplot(), loc="upper left", ncols=columns, **corner)
        return embed(figure, description)
