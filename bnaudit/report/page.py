"""Templates to self-contained pages.

A page's template extends `base.html`, and may import `parts.html`. Every value is escaped.
"""

import math
import re
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from bnaudit import wording
from bnaudit.norms.ops import OPS
from bnaudit.report import palette
from bnaudit.results import LIMIT
from bnaudit.system.version import __version__

_BREAKABLE_NUMBER = re.compile(r"(?<![\w.])-?[\d.]+e-\d+|(?<![\w.])-\d[\d.]*")


def prose(text: str) -> Markup:
    """Text in which no line ends inside a number, as a browser would let it after the sign of 2.8e-7."""
    return Markup(_BREAKABLE_NUMBER.sub(r'<span class="figure">\g<0></span>', str(escape(text))))


_FILTERS = (
    prose, math.log10,
    wording.number, wording.compact, wording.percent, wording.capped, wording.relative, wording.digits,
    wording.duration, wording.moment, wording.counted,
    wording.gist, wording.abridged, wording.dimensions,
)  # fmt: skip


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in dict.fromkeys((package, "bnaudit.report"))]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a page is rendered once, so compiling is most of the cost
    )
    environment.filters.update({function.__name__: function for function in _FILTERS})
    environment.globals.update(
        version=__version__,
        COLOURS=palette.COLOURS,
        GLYPHS=palette.GLYPHS,
        LIMIT=LIMIT,
        OPS=OPS,
    )
    return environment


def render(template: str, /, package: str = "bnaudit.report", **context: object) -> str:
    """Fill a template from the `templates` folder of `package`, or else from this package's."""
    return wording.printable(_environment(package).get_template(template).render(context))
