"""matplotlib figures as inline SVG that follows the page's light or dark colours.

Draw with the colours of `palette.LIGHT`; any other stays the same on both backgrounds. An Axes costs about
0.1 s, so what a table can show is better as a table.
"""

import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import matplotlib
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bnaudit.report.palette import LIGHT, SERIES
from bnaudit.wording import printable

SIZE = (5.0, 3.3)  # inches; text stays legible when this is shrunk to a phone's width

_STYLE: dict[Any, Any] = {
    "font.size": 10.5,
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
_VARIABLES = {colour: f"var(--{name})" for name, colour in LIGHT.items()}
_COLOUR = re.compile("|".join(_VARIABLES))
_FONT = re.compile(r"font: ([\d.]+px) [^;]*|font-family: [^;]*;?")  # text takes the page's font
_SPARE_DIGITS = re.compile(r"(?<=\.\d\d)\d+")
_LAYER = "layer-"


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
    """The figure as an <svg> element. `description` is for screen readers, and is unique in its page."""
    return _markup(_drawing(figure), description)


def embed_layers(figure: Figure, layers: Mapping[str, Sequence[Artist]]) -> list[Markup]:
    """A copy of the figure for each description, with that layer's artists and no other layer's.

    The ticks, labels and legend are nearly all of the cost, and this draws them once.
    """
    for index, artists in enumerate(layers.values()):
        for artist in artists:
            artist.set_gid(f"{_LAYER}{index}")
    root = _drawing(figure)
    layer_of = {group: group.attrib.pop("id") for group in root.iter("g") if "id" in group.attrib}
    families = {
        parent: list(parent) for parent in root.iter("g") if any(child in layer_of for child in parent)
    }
    copies = []
    for index, description in enumerate(layers):
        for parent, children in families.items():
            parent[:] = [child for child in children if layer_of.get(child) in (None, f"{_LAYER}{index}")]
        copies.append(_markup(root, description))
    return copies


def chart(draw: Callable[[Axes], object], description: str, size: tuple[float, float] = SIZE) -> Markup:
    """Call `draw` on a new Axes in the pages' style, and embed the result."""
    with styled():
        figure = new_figure(size)
        draw(figure.add_subplot())
        return embed(figure, description)


def _drawing(figure: Figure) -> ElementTree.Element:
    """The figure's SVG, fit to share a page with others."""
    drawn = io.StringIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root = ElementTree.fromstring(printable(drawn.getvalue()))
    for element in root.iter():
        _simplify(element)
    definitions = ElementTree.Element("defs")
    # matplotlib's style sheet would reach the whole page.
    definitions.extend([item for group in root.iter("defs") for item in group if item.tag != "style"])
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag != "defs"]
    root.insert(0, definitions)
    return root


def _simplify(element: ElementTree.Element) -> None:
    element.tag = element.tag.rpartition("}")[2]
    element.attrib = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
    element.tail = None
    if element.tag == "g":
        element.text = None
        if not element.get("id", "").startswith(_LAYER):
            element.attrib.pop("id", None)
    if element.get("transform", "").startswith("rotate(-0 "):
        del element.attrib["transform"]
    styles = {child.get("style", "") if child.tag.endswith("}use") else "" for child in element}
    if len(styles) == 1 and "" not in styles:  # a line's markers, which would each repeat it
        element.set("style", styles.pop())
        for child in element:
            del child.attrib["style"]
    for key in element.attrib.keys() & {"d", "x", "y"}:
        element.set(key, " ".join(_SPARE_DIGITS.sub("", element.attrib[key]).split()))
    if "style" in element.attrib:
        style = _COLOUR.sub(lambda match: _VARIABLES[match[0]], element.attrib["style"])
        element.set("style", _FONT.sub(lambda match: f"font-size: {match[1]}" if match[1] else "", style))


def _markup(root: ElementTree.Element, description: str) -> Markup:
    box = root.attrib["viewBox"]
    widest = f"max-width:{float(box.split()[2]) * 1.4:.0f}px"
    root.attrib = {
        "viewBox": box,
        "class": "chart",
        "role": "img",
        "aria-label": description,
        "style": widest,
    }
    svg = ElementTree.tostring(root, encoding="unicode")
    suffix = hashlib.sha256(ascii(description).encode()).hexdigest()[:6]
    for definition in root[0]:
        name = definition.attrib["id"]
        svg = svg.replace(name, name[:7] + suffix)
    return Markup(svg)
