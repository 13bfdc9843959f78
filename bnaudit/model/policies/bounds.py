"""When a way of casting counts as harmful, and how many samples it takes to tell. See docs/model.md."""

import math
from dataclasses import dataclass, replace

from bnaudit.floats.formats import FORMATS
from bnaudit.model.records import PolicyResult
from bnaudit.model.request import AuditRequest
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.wording import counted, number, percent, percentage

# With no bound from the user, casting is harmful if it makes the output this much worse than keeping all.
# Below the floor that factor is noise, and above the ceiling the model is not fit for the format at all.
WORSE_THAN_KEPT = 1.5
FLOOR_ROUNDOFFS = 4
CEILING_ROUNDOFFS = 32
CEILING = 0.05
WORSE_GRADIENT = 1.25
WORSE_DRIFT = 2.0  # a drift is that of one channel, and so is noisier
MOST_CHANGED = {"sample": 0.03, "token": 0.05}  # a language model has more near ties
MOST_DIVERGENCE = 0.002  # nats for each token, which is about 0.2% of perplexity
_MARGIN = 0.5  # of a bound, for a choice that is made on one batch and must hold on all
_Z = 1.96  # for 95% confidence
_COUNTS = [first * 10**power for power in range(6) for first in range(10, 100)]


@dataclass(frozen=True)
class Bounds:
    error: float
    accuracy_drop: float
    gradient_error: float
    drift: float
    changed: float = math.inf  # samples with another top class
    changed_share: float = math.inf
    kl_divergence: float = math.inf

    @classmethod
    def of(cls, kept: PolicyResult, dtype: str, request: AuditRequest) -> "Bounds":
        """`kept` is the result of keeping every norm in fp32."""
        roundoff = FORMATS[dtype].unit_roundoff
        ceiling = min(CEILING_ROUNDOFFS * roundoff, CEILING)
        near_kept = WORSE_THAN_KEPT * (math.inf if kept.error is None else kept.error)
        default = min(ceiling, max(near_kept, FLOOR_ROUNDOFFS * roundoff))
        # An error of e flips about that share of the ReLUs, by chance, which moves the gradient by sqrt(e).
        from_flips = math.sqrt(default)
        is_language = kept.kl_divergence is not None
        bounds = cls(
            (math.inf if is_language else default) if request.max_error is None else request.max_error,
            math.inf if request.max_accuracy_drop is None else request.max_accuracy_drop,
            max(WORSE_GRADIENT * (kept.gradient_error or 0), from_flips),
            max(WORSE_DRIFT * max(kept.drift, default=0), STALL_LIMIT),
        )
        if request.is_bounded:
            return bounds
        return replace(
            bounds,
            changed=math.inf if kept.failure else _by_chance(kept.changed),
            changed_share=MOST_CHANGED[kept.unit] if kept.gradient_error is None else math.inf,
            kl_divergence=MOST_DIVERGENCE,
        )

    def with_margin(self) -> "Bounds":
        return replace(
            self, **{n: _MARGIN * getattr(self, n) for n in ("error", "changed_share", "kl_divergence")}
        )

    def missed(self, result: PolicyResult) -> str:
        """The first bound that `result` is over, in words; empty if none."""
        if result.failure:
            return f"it does not run: {result.failure}"
        if result.non_finite:
            return "the output holds NaN or inf"
        changed, total = result.changed, result.classified
        if changed and _true_share(changed / total, total)[0] > self.changed_share:
            return (
                f"{_changes(result)}, or {percent(changed / total)}, where "
                f"{MOST_CHANGED[result.unit]:.0%} is the bound"
            )
        for name, figure, bound, shown in (
            ("output error", result.error, self.error, percentage),
            ("KL divergence", result.kl_divergence, self.kl_divergence, number),
            ("accuracy drop", result.accuracy_drop, self.accuracy_drop, number),
            ("gradient error", result.gradient_error, self.gradient_error, percentage),
            ("drift of the running statistics", max(result.drift, default=None), self.drift, number),
        ):
            if figure is not None and not math.isfinite(figure):
                return f"the {name} is not finite"
            if figure is not None and figure > bound:
                return f"the {name} is {shown(figure)}, over the bound of {shown(bound)}"
        return _changes(result) if changed > self.changed else ""


def _changes(result: PolicyResult) -> str:
    return f"the {result.top} changes for {result.changed:,} of {counted(result.classified, result.unit)}"


def _by_chance(count: int) -> float:
    """The largest count that a sign test cannot tell from this one."""
    return count + _Z**2 / 2 + _Z * math.sqrt(2 * count + _Z**2 / 4)


def _true_share(share: float, total: int) -> tuple[float, float]:
    """Wilson's interval. Its lower end is too high for one or two events, and is then left at 0."""
    middle, spread = share * total + _Z**2 / 2, _Z * math.sqrt(total * share * (1 - share) + _Z**2 / 4)
    low = (middle - spread) / (total + _Z**2) if share * total > 2.5 else 0.0
    return low, (middle + spread) / (total + _Z**2)


def samples_needed(result: PolicyResult, samples: int) -> int:
    """To tell if the share of harmed samples, as it has been so far, is within the limit. 0 if known."""
    total, limit = result.classified or samples, MOST_CHANGED[result.unit]

    def is_clear(count: int) -> bool:
        low, high = _true_share(result.changed / total, count)
        return not low <= limit < high and _true_share(0, count)[1] <= limit

    return 0 if is_clear(total) else next((n for n in _COUNTS if n > total and is_clear(n)), _COUNTS[-1])
