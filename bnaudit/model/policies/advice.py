"""Choosing the layers that must stay fp32. Nothing is recommended that was not run."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bnaudit.floats.formats import FORMATS
from bnaudit.model.records import Advice, Layer, PolicyResult
from bnaudit.model.request import AuditRequest
from bnaudit.norms.ops import OPS
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.wording import counted, joined, number

# With no bound from the user, casting is harmful if it makes the output this much worse than keeping all.
# Below the floor that factor is noise, and above the ceiling the model is not fit for the format at all.
WORSE_THAN_KEPT = 1.5
FLOOR_ROUNDOFFS = 4
CEILING_ROUNDOFFS = 32
CEILING = 0.05
WORSE_GRADIENT = 1.25
WORSE_DRIFT = 2.0  # a drift is that of one channel, and so is noisier
ENOUGH_SAMPLES = 100  # with fewer, even no change of class leaves room for a change in 4% of the data
_Z = 1.96  # for 95% confidence

Keep = tuple[str, ...]


@dataclass(frozen=True)
class Bounds:
    error: float
    accuracy_drop: float
    gradient_error: float
    drift: float
    changed: float = math.inf  # samples with another top class

    @classmethod
    def of(cls, kept: PolicyResult, dtype: str, request: AuditRequest) -> "Bounds":
        """Bounds near the result of keeping every layer, which is all that advice can reach."""
        roundoff = FORMATS[dtype].unit_roundoff
        ceiling = min(CEILING_ROUNDOFFS * roundoff, CEILING)
        near_kept = WORSE_THAN_KEPT * (math.inf if kept.error is None else kept.error)
        default = min(ceiling, max(near_kept, FLOOR_ROUNDOFFS * roundoff))
        # An error of e flips about that share of the ReLUs, by chance, which moves the gradient by sqrt(e).
        from_flips = math.sqrt(default)
        return cls(
            default if request.max_error is None else request.max_error,
            math.inf if request.max_accuracy_drop is None else request.max_accuracy_drop,
            max(WORSE_GRADIENT * (kept.gradient_error or 0), from_flips),
            max(WORSE_DRIFT * max(kept.drift, default=0), STALL_LIMIT),
            math.inf if request.is_bounded or kept.failure else _by_chance(kept.changed),
        )

    def missed(self, result: PolicyResult) -> str:
        """The first bound that `result` is over, in words; empty if none."""
        if result.failure:
            return f"it does not run: {result.failure}"
        for name, figure, bound in (
            ("output error", result.error, self.error),
            ("accuracy drop", result.accuracy_drop, self.accuracy_drop),
            ("gradient error", result.gradient_error, self.gradient_error),
            ("drift of the running statistics", max(result.drift, default=None), self.drift),
        ):
            if figure is not None and not math.isfinite(figure):
                return f"the {name} is not finite"
            if figure is not None and figure > bound:
                return f"the {name} is {number(figure)}, over the bound of {number(bound)}"
        if result.changed > self.changed:
            return f"the top class changes for {result.changed:,} of {counted(result.classified, 'sample')}"
        return ""


def _by_chance(count: int) -> float:
    """The largest count that a sign test cannot tell from this one."""
    return count + _Z**2 / 2 + _Z * math.sqrt(2 * count + _Z**2 / 4)


def _upper_share(count: int, total: int) -> float:
    """Wilson's bound on the true share."""
    spread = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return min(1.0, (count + _Z**2 / 2 + spread) / (total + _Z**2))


def keep_for(layers: Iterable[Layer]) -> Keep:
    return tuple(dict.fromkeys(name for layer in layers for name in layer.keep))


def _required(layers: Iterable[Layer]) -> Keep:
    """The layers that can stall, which are always kept: a stall takes hundreds of steps to show."""
    return keep_for(layer for layer in layers if layer.stalls)


def is_enough(result: PolicyResult, bounds: Bounds, layers: Iterable[Layer]) -> bool:
    return not bounds.missed(result) and set(_required(layers)) <= set(result.kept)


def search(layers: Sequence[Layer], passes: Callable[[Keep], bool]) -> list[Keep]:
    """Sets that pass, given that keeping everything does: the few likeliest layers, and those pruned.

    Errors cancel, so keeping more can be worse, and the ranking only decides what to try first.
    """
    required = _required(layers)
    ranked = sorted(layers, key=lambda layer: (not layer.fragile, -_gain(layer)))
    units = list(dict.fromkeys(layer.keep for layer in ranked if not set(layer.keep) <= set(required)))
    order = keep_for(layers)

    def names(chosen: Iterable[Keep]) -> Keep:
        wanted = {*required, *(name for unit in chosen for name in unit)}
        return tuple(name for name in order if name in wanted)

    count = 0
    while count < len(units) and not passes(names(units[:count])):
        count = 2 * count or 1
    chosen = units[:count]
    found = [names(chosen)]
    size = len(chosen) // 2
    while size:
        for start in reversed(range(0, len(chosen), size)):
            fewer = chosen[:start] + chosen[start + size :]
            if passes(names(fewer)):
                chosen = fewer
        size //= 2
    return [*found, names(chosen)]


def _gain(layer: Layer) -> float:
    """The squared error that keeping the layer removes, locally."""
    return layer.cast_error**2 - layer.kept_error**2 if math.isfinite(layer.kept_error) else 0.0


def advise(
    layers: Sequence[Layer],
    results: Sequence[PolicyResult],
    dtype: str,
    request: AuditRequest,
    default_keeps_all: bool,
) -> Advice:
    """The smallest set that met the bounds on all the data."""
    cast, kept = (next(result for result in results if result.policy == name) for name in ("cast", "bn_fp32"))
    bounds = Bounds.of(kept, dtype, request)
    options = [cast, *sorted((r for r in results if r.policy == "chosen"), key=lambda r: len(r.kept)), kept]
    best = next((result for result in options if is_enough(result, bounds, layers)), None)
    fragile = [layer.name for layer in layers if layer.fragile]
    ruined = [layer.name for layer in layers if layer.is_ruined_on_arrival]
    rounded = [layer.name for layer in layers if layer.is_ruined_on_arrival and not layer.overflowing_inputs]
    may_fold = kept.gradient_error is None and "folded" not in request.policies
    folding = " Folding never rounds a layer's input; --policy folded tries it." if may_fold else ""
    norm = OPS[request.op].title
    everything = "" if default_keeps_all else f", layers={list(kept.kept)!r}"

    def advice(verdict: str, result: PolicyResult, text: str) -> Advice:
        argument = everything if result is kept else f", layers={list(result.kept)!r}"
        code = f"bnaudit.keep_batchnorm_fp32(model, {dtype!r}{argument})"
        if result is cast:
            code = f"model.to(torch.{FORMATS[dtype].long_name})"
        text += _on_overflow(layers, dtype, norm)
        if best and result.classified:
            text += _on_classes(result, kept)
        if best and result.gradient_error is not None:
            text += _on_gradients(result, kept, dtype, norm)
        elif best:
            text += _on_training(layers, result, dtype, request.train)
        return Advice(
            verdict,
            result.kept,
            bounds.error,
            text,
            code if best else "",
            result,
        )

    if best is None:
        text = f"Keeping {norm} in fp32 is not enough: with every layer kept, {bounds.missed(kept)}."
        if fragile:
            text += f" Look first at {name_list(fragile)}."
        text += folding if ruined else ""
        others = [
            r.title for r in results if r.policy in ("autocast", "ops", "folded") and not bounds.missed(r)
        ]
        return advice(
            "not_enough", kept, text + (f" Within the bound: {'; '.join(others)}." if others else "")
        )
    if best is cast:
        mode = "eval" if cast.gradient_error is None else "training"
        is_clear = not (fragile or cast.changed) and (cast.gradient_error or 0) <= CEILING
        text = f"{'All safe' if is_clear else 'Within the bounds'} in {mode}, on this data: "
        text += f"with every layer cast the output error is {number(cast.error)}"
        text += "." if kept.failure else f", against {number(kept.error)} with {norm} kept in fp32."
        if fragile:
            text += f" The harm in {name_list(fragile)} stays within the bound."
        return advice("all_safe", cast, text)
    why = bounds.missed(cast) or "running statistics can stall"
    what = f"every {norm}" if best is kept and len(best.kept) > 3 else name_list(best.kept)
    text = f"Keep {what} in fp32: the output error is then {number(best.error)}"
    text += f"{_beside(best, kept, number(kept.error))}. With all cast, {why}."
    if rounded:
        text += f" Kept or not, the input of {name_list(rounded)} loses digits in {dtype}.{folding}"
    may_shrink = len(best.kept) > max(1, len(_required(layers)))
    if best is kept and may_shrink and not request.advise:
        text += " Fewer layers may do; --advise searches for them."
    return advice("keep", best, text)


def _beside(result: PolicyResult, kept: PolicyResult, figure: str) -> str:
    return "" if result is kept or kept.failure else f" ({figure} with all kept)"


def _on_overflow(layers: Sequence[Layer], dtype: str, norm: str) -> str:
    if not (over := [layer for layer in layers if layer.overflowing_inputs]):
        return ""
    names, largest = name_list([layer.name for layer in over]), max(layer.largest for layer in over)
    return f" The input of {names} reaches {number(largest)} and overflows {dtype} before {norm} gets it."


def _on_classes(result: PolicyResult, kept: PolicyResult) -> str:
    changed, total = result.changed, result.classified
    text = f" The top class changes for {changed:,} of {counted(total, 'sample')}"
    if changed or kept.changed:
        text += _beside(result, kept, f"{kept.changed:,}")
    if total < ENOUGH_SAMPLES:
        text += (
            f": too few samples to tell, as the true share could be up to {_upper_share(changed, total):.0%}"
        )
    return f"{text}."


def _on_training(layers: Sequence[Layer], result: PolicyResult, dtype: str, was_audited: bool) -> str:
    """Advice for eval says nothing of training."""
    stalling = sum(layer.stalling > 0 and not set(layer.keep) <= set(result.kept) for layer in layers)
    text = " Training has its own advice" if was_audited else " Training was not checked (--train does that)"
    if stalling:
        share = f"{stalling:,} of {counted(len(layers), 'layer')}"
        text += f": there the running statistics of {share} could stall in {dtype}"
    return f"{text}."


def _on_gradients(result: PolicyResult, kept: PolicyResult, dtype: str, norm: str) -> str:
    """A sentence on the gradient error. Its bound is relative, so meeting that does not make it small."""
    text = f" The gradient error is {number(result.gradient_error)}"
    text += _beside(result, kept, number(kept.gradient_error))
    if (kept.gradient_error or 0) > CEILING:
        return (
            f"{text}: that is large, and keeping {norm} does not fix it. "
            f"Only a training run shows whether {dtype} will do."
        )
    return f"{text}; weight updates were not audited."


def name_list(names: Sequence[str]) -> str:
    """Quoted, since a name such as 0 would read as a count."""
    if len(names) > 3:
        return f"{counted(len(names), 'layer')} ({names[0]!r}, ...)"
    return joined([repr(name) for name in names])
