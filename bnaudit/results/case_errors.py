"""What the regression rule looks at in a measurement, which is also what a baseline keeps."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal

from bnaudit.cases.recipe import Recipe
from bnaudit.results import LIMIT, Measurement, OutputError, PathInfo, Severity
from bnaudit.results.measurement import FAULTS
from bnaudit.results.severity import WRONG_SHARE
from bnaudit.wording import digits, number, relative

MEASURED, DECLINED, CRASHED = "measured", "declined", "crashed"
_THREE_DIGITS_UP = Context(prec=3, rounding=ROUND_CEILING)


def coarse(ratio: float) -> float:
    """Round up to a whole number of at most three digits, so that a last bit does not show in a diff."""
    whole = float(max(math.ceil(ratio), 1))
    return whole if whole < 1000 else float(_THREE_DIGITS_UP.create_decimal(Decimal(repr(whole))))


@dataclass(frozen=True)
class CoarseError:
    """One output's error."""

    ratio: float = 0.0
    fault: str = ""  # a key of FAULTS
    non_finite: int = 0
    source: OutputError | None = field(default=None, compare=False)  # a baseline does not keep it

    @classmethod
    def of(cls, error: OutputError) -> "CoarseError":
        return cls(coarse(error.ratio), error.fault, error.non_finite, error)

    @property
    def share(self) -> float:
        """The error as a share of the output's size; 0 where that is not known."""
        return self.source.share if self.source else 0.0

    @property
    def is_silently_wrong(self) -> bool:
        """Whether a finite element is far off. Only one that was just measured can tell."""
        error = self.source
        if error is None or error.ratio <= LIMIT:
            return False
        return error.relative > WRONG_SHARE if error.fault else error.verdict == "wrong"

    @property
    def detail(self) -> str:
        """The worst element in words, if it is known."""
        error = self.source
        if error is None or error.exact is None or error.fault not in ("", "non_finite"):
            return ""
        got = "NaN or inf" if error.got is None else digits(error.got, error.exact)
        return f"{list(error.index)} is {got}, and should be {digits(error.exact, error.got)}"

    @property
    def severity(self) -> Severity:
        """Its place among other coarse errors. They keep no verdict, so only a fault makes one `wrong`."""
        verdict = "wrong" if self.fault else "lossy" if self.ratio > LIMIT else "sound"
        return Severity.of(verdict, self.fault, self.ratio)

    def __str__(self) -> str:
        if self.non_finite:
            return f"{self.non_finite:,} NaN or inf"
        if self.fault or self.ratio <= LIMIT:
            return FAULTS[self.fault] if self.fault else f"accurate (ratio {number(self.ratio)})"
        return (
            f"{f'off by {relative(self.share)}' if self.share else 'inaccurate'} (ratio {number(self.ratio)})"
        )


@dataclass(frozen=True)
class CaseErrors:
    """One case's errors."""

    recipe: Recipe
    digest: str  # empty where the inputs were never built, or went down with a worker
    state: str = MEASURED
    figures: dict[str, CoarseError] = field(default_factory=dict)
    fault: str = ""  # of the call as a whole
    # A baseline does not keep the rest.
    reason: str = field(default="", compare=False)  # for a crash, a fault or declining
    skipped_follow_up: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, measurement: Measurement) -> "CaseErrors":
        return cls(
            measurement.recipe,
            measurement.digest,
            {"unsupported": DECLINED, "crashed": CRASHED}.get(measurement.verdict, MEASURED),
            {name: CoarseError.of(error) for name, error in measurement.outputs.items()},
            measurement.fault,
            measurement.reason,
            measurement.skipped_follow_up,
        )

    @classmethod
    def undeclared(cls, path: PathInfo, recipe: Recipe) -> "CaseErrors":
        """The record of a case that the path's declaration rules out."""
        return cls(recipe, "", DECLINED, reason=path.rules_out(recipe))

    @property
    def is_declined(self) -> bool:
        return self.state == DECLINED

    @property
    def output_names(self) -> Collection[str]:
        return self.figures.keys()

    def __str__(self) -> str:
        if self.state != MEASURED:
            return self.state
        worst = max(self.figures.values(), key=lambda error: error.severity, default=CoarseError())
        return FAULTS[self.fault] if self.fault else str(worst)
