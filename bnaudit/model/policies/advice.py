"""Choosing what must stay fp32. Nothing is recommended that was not run."""

import math
from collections.abc import Callable, Iterable, Sequence

from bnaudit.model.policies.bounds import CEILING, Bounds, samples_needed
from bnaudit.model.records import Advice, Assessment, Layer, PolicyResult
from bnaudit.model.request import AuditRequest
from bnaudit.wording import counted, percentage, quoted_names

Keep = tuple[str, ...]
_FEW = 3


def keep_for(layers: Iterable[Layer]) -> Keep:
    return tuple(dict.fromkeys(name for layer in layers for name in layer.keep))


def _required(layers: Iterable[Layer]) -> Keep:
    """A stall takes hundreds of steps to show, and one layer's gradients are lost among the others."""
    return keep_for(layer for layer in layers if layer.stalls or layer.own_kernel_error)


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
    found: Assessment, request: AuditRequest, is_random: bool, code_of: Callable[[PolicyResult], str]
) -> Advice:
    """The least that met the bounds on all the data: no layer, some norms, all of them, or other modules."""
    cast, kept = found.policy("cast"), found.policy("bn_fp32")
    bounds = Bounds.of(kept, found.dtype, request)
    chosen = sorted((r for r in found.policies if r.policy == "chosen"), key=lambda r: len(r.kept))
    if found.mode == "train" and not request.advise:  # where many are at risk, the rest may be later on
        chosen = [result for result in chosen if len(result.kept) <= _FEW]
    best = next((result for result in (cast, *chosen, kept) if is_enough(result, bounds, found.layers)), None)
    verdict = "all_safe" if best is cast else "keep" if best else "not_enough"
    layers = (best or kept).kept
    wider = next((r for r in found.policies if r.policy == "modules" and not bounds.missed(r)), None)
    # Where inference needs more than the norms, one change should serve for training too.
    best = wider if wider and (not best or (found.mode == "train" and verdict == "keep")) else best
    modules = best.kept if best and best.policy == "modules" else ()
    needed = samples_needed(best, found.samples) if best and found.mode == "eval" else 0
    if verdict == "all_safe":
        outcome, text = _when_within_bounds(found, needed, is_random)
    elif verdict == "keep":
        outcome, text = "fail", _when_norms_harm(found, bounds)
    else:
        outcome, text = "fail", _when_not_enough(found, bounds, modules)
    code = code_of(best) if best else ""
    return Advice(verdict, layers, bounds.error, text, code, best or kept, outcome, modules, needed)


def _when_within_bounds(found: Assessment, needed: int, is_random: bool) -> tuple[str, str]:
    cast = found.policy("cast")
    if is_random:
        return "inconclusive", "No harm was seen, but the input was random noise. Give real data with --data."
    if cast.gradient_error is not None and cast.gradient_error > CEILING:
        return "inconclusive", (
            "The norms are not your problem, but the gradients are off by "
            f"{percentage(cast.gradient_error)}, "
            "and keeping the norms in fp32 does not fix that. Only a training run shows "
            f"whether {found.dtype} will do."
        )
    if cast.gradient_error is not None:
        return "pass", (
            f"The norms are not your problem: with everything cast, the gradients are off by "
            f"{percentage(cast.gradient_error)}. Weight updates and convergence were not tested."
        )
    if needed:
        seen = counted(cast.classified or found.samples, cast.unit)
        return "inconclusive", (
            f"No harm was proved, but {seen} cannot show that the cast is safe. About {needed:,} would do."
        )
    return "pass", "Casting the whole model, norms and all, is safe on this data."


def _when_norms_harm(found: Assessment, bounds: Bounds) -> str:
    if missed := bounds.missed(found.policy("cast")):
        return f"Casting the norms harms the model: {missed}."
    if any(layer.stalls for layer in found.layers):
        return (
            f"In {found.dtype}, the norms' running statistics can stall, which spoils the model in eval mode."
        )
    return "On the CPU, the cast norms run an inaccurate kernel. A GPU's kernels were not tested."


def _when_not_enough(found: Assessment, bounds: Bounds, modules: Keep) -> str:
    cast, kept = found.policy("cast"), found.policy("bn_fp32")
    if found.fragile or not bounds.missed(cast):
        text = f"Keeping the norms in fp32 is not enough: even so, {bounds.missed(kept)}."
    else:
        text = f"The norms are not your problem, but the cast is not safe: {bounds.missed(cast)}."
    if modules:
        return f"{text} The harm comes from {quoted_names(modules)}."
    others = [
        r.title for r in found.policies if r.policy in ("autocast", "ops", "folded") and not bounds.missed(r)
    ]
    if others:
        return f"{text} These are within the bounds: {'; '.join(others)}."
    return (
        f"{text} No small set of modules was found to fix that; --policy all tries autocast and other ways."
    )
