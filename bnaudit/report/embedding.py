"""matplotlib figures as images in a page. An Axes costs about 0.1 s, so what a table can show is a table."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bnaudit.report.palette import LIGHT, SERIES

SIZE = (5.0, 3.3)  # inches; text stays legible when this is shrunk to a phone's width
_PIXELS_AN_INCH = 100  # at most

_STYLE: dict[Any, Any] = {
    "font.size": 10.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # as wide as each other
    "text.parse_math": False,  # a $ in a kernel's name is a $; so label log axes with a formatter of your own
    "svg.fonttype": "none",
    "svg.hashsalt": "bnaudit",  # the same run gives the same page
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "axes.titlelocation": "left",
    "axes.prop_cycle": cycler(color=SERIES),
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 10,
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "grid.color": LIGHT["rule"],
    "text.color": LIGHT["ink"],
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), LIGHT["muted"]),
}


@contextmanager
def styled() -> Iterator[None]:
    """The pages' style, whatever the user's matplotlibrc says. Both make and embed a figure inside it."""
    defaults: dict[Any, Any] = {
        key: value for key, value in dict.items(matplotlib.rcParamsDefault) if key != "backend"
    }
    with matplotlib.rc_context({**defaults, **_STYLE}), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # the browser draws the text, with its own fonts
        yield


def new_figure(size: tuple[float, float] = SIZE, *, fit: bool = True) -> Figure:
    """A figure that pyplot knows nothing of. `fit` finds room for the labels, and doubles the cost."""
    figure = Figure(figsize=size, layout="constrained" if fit else None)
    FigureCanvasSVG(figure)
    return figure


def embed(figure: Figure, description: str) -> Markup:
    """The figure as an <img> element. `description` is for screen readers."""
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    image = Markup(
        '<img class="chart" alt="{}" style="max-width:{:.0f}px" src="data:image/svg+xml;base64,{}">'
    )
    return image.format(
        description, figure.get_figwidth() * _PIXELS_AN_INCH, b64encode(drawn.getvalue()).decode()
    )


def chart(draw: Callable[[Axes], object], description: str, size: tuple[float, float] = SIZE) -> Markup:
    """Call `draw` on a new Axes in the pages' style, and embed the result."""
    with styled():
        figure = new_figure(size)
        draw(figure.add_subplot())
        return embed(figure, description)
