"""Why a bound is wide, in words."""

from collections.abc import Iterator, Mapping

from bnaudit.bounds.comparing import Width
from bnaudit.norms.outputs import is_gradient
from bnaudit.results import OutputError
from bnaudit.results.measurement import CANCELLATION, FOR_A_TIGHTER_BOUND, OWN_ROUNDINGS
from bnaudit.wording import abridged_list, percent, percentage

# Times what storing a result costs. A gradient takes about twice the steps.
_WIDER, _WIDER_IN_A_GRADIENT = 3, 6
_NOTABLE = 2.0**-8  # of the answer. In fp32, ordinary sums and differences stay well under this
_FEW = 0.02  # of the elements, as lie on a kink or a tie

Compared = Mapping[str, tuple[OutputError, Width]]


def _cause(name: str, error: OutputError, width: Width) -> str:
    """Empty if the bound is about as tight as one can be."""
    least = (_WIDER_IN_A_GRADIENT if is_gradient(name) else _WIDER) * width.storing
    is_wide = error.too_wide or error.ill_conditioned > _FEW * error.elements
    if width.arithmetic > max(least, _NOTABLE, width.rounding):
        return CANCELLATION
    if width.rounding and (is_wide or width.storing + width.rounding > max(least, 2.0**-12)):
        return OWN_ROUNDINGS
    return CANCELLATION if is_wide else ""


def causes_of_widening(compared: Compared) -> dict[str, list[str]]:
    """Each with the results whose bound it widens."""
    every = {
        cause: [name for name in compared if _cause(name, *compared[name]) == cause]
        for cause in FOR_A_TIGHTER_BOUND
    }
    return {cause: names for cause, names in every.items() if names}


def _what_passes(name: str, error: OutputError, width: Width) -> str:
    if error.ill_conditioned > (0 if error.too_wide else _FEW * error.elements):
        share = error.ill_conditioned / error.elements
        return f"nearly any value in {name if share > 0.995 else f'{percent(share)} of {name}'}"
    size = max(sum(width), error.relative if error.too_wide else 0)
    return f"an error of {percentage(size)} in {name}"


def widening(compared: Compared) -> Iterator[str]:
    for cause, names in causes_of_widening(compared).items():
        passing = abridged_list([_what_passes(name, *compared[name]) for name in names])
        advice = FOR_A_TIGHTER_BOUND[cause]
        yield f"The bound is widened by {cause}, and allows {passing}. For a tighter one, {advice}."
