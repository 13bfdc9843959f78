"""What the gate keeps of a measurement."""

import math
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal

from bnaudit.recipe import Recipe
from bnaudit.results import Measurement, OutputError, PathInfo
from bnaudit.results.measurement import FAULTS
from bnaudit.wording import digits, gist, number

MEASURED, DECLINED, CRASHED = "measured", "declined", "crashed"
_THREE_DIGITS_UP = Context(prec=3, rounding=ROUND_CEILING)


def coarse(ratio: float) -> float:
    """Rounded up to a whole number of at most three digits, so that a last bit does not show in a diff."""
    return float(_THREE_DIGITS_UP.create_decimal(Decimal(repr(float(max(math.ceil(ratio), 1))))))


@dataclass(frozen=True)
class CoarseError:
    """One output's error."""

    ratio: float = 0.0
    fault: str = ""  # a key of FAULTS
    non_finite: int = 0
    detail: str = field(default="", compare=False)  # the worst element; a baseline does not keep it

    @classmethod
    def of(cls, error: OutputError) -> "CoarseError":
        detail = ""
        if error.exact is not None and error.fault in ("", "non_finite"):
            got = "NaN or inf" if error.got is None else digits(error.got, error.exact)
            detail = f"{list(error.index)} is {got}, and should be {digits(error.exact, error.got)}"
        return cls(coarse(error.ratio), error.fault, error.non_finite, detail)

    def __str__(self) -> str:
        if self.non_finite:
            return f"{self.non_finite:,} NaN or inf"
        return FAULTS[self.fault] if self.fault else f"ratio {number(self.ratio)}"


@dataclass(frozen=True)
class CaseErrors:
    """One case's errors."""

    recipe: Recipe
    digest: str  # empty where the inputs were never built, or went down with a worker
    state: str = MEASURED
    figures: dict[str, CoarseError] = field(default_factory=dict)
    fault: str = ""  # of the call as a whole
    message: str = field(default="", compare=False)  # a baseline does not keep it

    @classmethod
    def of(cls, measurement: Measurement) -> "CaseErrors":
        return cls(
            measurement.recipe,
            measurement.digest,
            {"unsupported": DECLINED, "crashed": CRASHED}.get(measurement.verdict, MEASURED),
            {name: CoarseError.of(error) for name, error in measurement.outputs.items()},
            measurement.fault,
            measurement.message,
        )

    @classmethod
    def undeclared(cls, path: PathInfo, recipe: Recipe) -> "CaseErrors":
        """For a case that the path's declaration rules out."""
        reason = path.why_not(recipe.dtype, recipe.params) or f"it does not take {recipe.layout} tensors"
        return cls(recipe, "", DECLINED, message=reason)

    @property
    def reason(self) -> str:
        """The line of the message that says most. A dead worker's fate comes after its traceback."""
        last = self.message.rpartition("\n")[2]
        return last if last.startswith("The worker") else gist(self.message)

    def __str__(self) -> str:
        if self.state != MEASURED:
            return self.state
        worst = max(self.figures.values(), key=lambda f: (bool(f.fault), f.ratio), default=CoarseError())
        return FAULTS[self.fault] if self.fault else str(worst)
