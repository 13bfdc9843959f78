"""What harms a run, the worst first. Layers that share a cause and a fix are one problem."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bnaudit.norms.ops import OPS
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import GRADES
from bnaudit.watching.judging import is_slight
from bnaudit.watching.records import Explanation, Moment, NonFinite, Onset, WatchedLayer
from bnaudit.wording import counted, number, percentage, short_percentage

_KINDS = ("non_finite", "stall", "kernel", "input", "slight")  # in the order of harm


@dataclass(frozen=True)
class Problem:
    kind: str  # of _KINDS
    layers: tuple[str, ...]  # the worst first
    title: str
    onset: Onset | None
    evidence: str
    explanation: Explanation
    size: float = 0.0


def harm(layer: WatchedLayer) -> tuple[int, float]:
    return GRADES.index(layer.grade), math.inf if layer.error is None else layer.error


def _kernel_onset(layer: WatchedLayer) -> Onset | None:
    """A watch of version 1 may have only the history to tell it."""
    return layer.onset or next((Onset(each.step) for each in layer.history if each.grade != "accurate"), None)


def _stall_onset(layer: WatchedLayer) -> Onset | None:
    return Onset(step) if layer.drift and (step := layer.drift.first_step) is not None else None


def _first(onsets: Sequence[Onset | None]) -> Onset | None:
    return min(filter(None, onsets), key=lambda each: (not each.training, each.step), default=None)


def _subject(layers: Sequence[WatchedLayer]) -> str:
    kinds = {OPS[layer.op].title for layer in layers}
    kind = kinds.pop() if len(kinds) == 1 else "norm"
    return f"{kind} {layers[0].name!r}" if len(layers) == 1 else counted(len(layers), kind)


def _non_finite(event: NonFinite, layer: WatchedLayer | None) -> Problem:
    """Where the layer itself made it, its own diagnosis says more than the model's."""
    own = layer.explanation if layer and event.made and not event.backward else Explanation()
    explanation = (
        own if own.fixes or not event.explanation.words + event.explanation.hint else event.explanation
    )
    if explanation is own and not own.words:
        explanation = replace(own, cause=event.explanation.cause, words=event.explanation.words)
    origin, cause = event.origin or (event.layer if event.made else ""), explanation.cause
    sources = {"non_finite_input": ", from the data", "non_finite_weights": ", in the weights"}
    where = f", from {origin!r}" if origin else sources.get(cause, "")
    title = f"NaN or inf at {Moment(event.step, event.training)}{where}"
    evidence = f"{event.describe()[0].upper()}{event.describe()[1:]}."
    if event.outputs_spoiled:
        steps, last = counted(event.outputs_spoiled, "step"), f"step {event.last_spoiled:,}"
        evidence += f" The model's output was not finite in at least {steps}, the last being {last}."
    return Problem("non_finite", (event.layer,), title, None, evidence, explanation, -event.step)


def _stall(layers: list[WatchedLayer]) -> Problem:
    drifts = {layer.name: layer.drift for layer in layers if layer.drift}
    names = sorted(drifts, key=lambda name: -drifts[name].shift)
    worst = drifts[names[0]]
    stalls = worst.stalled or worst.explanation.cause == "stalled_statistics"
    title = f"the running statistics of {_subject(layers)} {'stall' if stalls else 'drift'}"
    evidence = worst.describe(names[0])
    onset = _first(list(map(_stall_onset, layers)))
    return Problem("stall", tuple(names), title, onset, evidence, worst.explanation, worst.shift)


def _is_slight(layer: WatchedLayer) -> bool:
    return is_slight(layer.error, layer.rounding)


def _kernel(layers: list[WatchedLayer]) -> Problem:
    layers = sorted(layers, key=harm, reverse=True)
    worst, facts = layers[0], layers[0].worst
    size = (
        "NaN or inf"
        if worst.error is None
        else f"off by {'up to ' if layers[1:] and worst.error <= 1 else ''}{percentage(worst.error)}"
    )
    parameters = f" with {worst.params} parameters" if worst.params != worst.dtype else ""
    call = [
        f"{worst.dtype}{parameters}",
        *([worst.layout.replace("_", "-")] if worst.layout != "contiguous" else []),
    ]
    if facts:
        call += [f"{facts.n:,} values in each {OPS[worst.op].unit}"]
        call += [f"|mean|/std {number(facts.offset)}"] if OPS[worst.op].centred else []
    error = "NaN or inf" if worst.error is None else f"a relative error of {percentage(worst.error)}"
    beside = (
        "" if worst.error is None else f", where rounding alone costs {short_percentage(worst.rounding or 0)}"
    )
    moment = Moment(worst.step, not facts or facts.training)
    evidence = f"At {moment}, {worst.name!r} has {error} in {worst.output}{beside} ({', '.join(call)})."
    title = f"{worst.output} of {_subject(layers)} is {size}"
    onset, names = _first(list(map(_kernel_onset, layers))), tuple(layer.name for layer in layers)
    kind = "slight" if all(map(_is_slight, layers)) else "kernel"
    return Problem(kind, names, title, onset, evidence, worst.explanation, harm(worst)[1])


def _input(layers: list[WatchedLayer]) -> Problem:
    lost = {layer.name: layer.lost_digits for layer in layers if layer.lost_digits}
    names = sorted(lost, key=lambda name: -lost[name].error)
    worst = lost[names[0]]
    evidence = (
        f"In the input of {names[0]!r}, |mean|/std reaches {number(worst.offset)}. "
        f"Rounding that to {worst.dtype} "
        f"puts an error of about {percentage(worst.error)} into the layer's output."
    )
    title, onset = (
        f"the input of {_subject(layers)} has already lost its digits",
        _first([e.onset for e in lost.values()]),
    )
    return Problem("input", tuple(names), title, onset, evidence, worst.explanation, worst.error)


def _each(layers: Sequence[WatchedLayer], events: Sequence[NonFinite]) -> Iterator[Problem]:
    by_name = {layer.name: layer for layer in layers}
    yield from (_non_finite(event, by_name.get(event.layer)) for event in events)
    stalled = (layer for layer in layers if layer.drift and layer.drift.matters)
    yield from map(_stall, grouped(stalled, lambda layer: layer.drift and layer.drift.explanation).values())
    told = {event.layer for event in events if event.made}
    off = (each for each in layers if _kernel_onset(each) and not (each.name in told and each.error is None))
    yield from map(
        _kernel,
        grouped(
            off, lambda layer: (layer.explanation, not layer.explanation.fixes and _is_slight(layer))
        ).values(),
    )
    lossy = (layer for layer in layers if layer.lost_digits)
    yield from map(
        _input, grouped(lossy, lambda layer: layer.lost_digits and layer.lost_digits.explanation).values()
    )


def problems_of(layers: Sequence[WatchedLayer], events: Sequence[NonFinite]) -> list[Problem]:
    """A faulty kernel and a rounded input both spoil a layer's output, so their sizes order them."""
    rank = {kind: _KINDS.index("kernel" if kind == "input" else kind) for kind in _KINDS}
    return sorted(_each(layers, events), key=lambda problem: (rank[problem.kind], -problem.size))


def with_conclusions(layers: Sequence[WatchedLayer], events: Sequence[NonFinite]) -> tuple[WatchedLayer, ...]:
    """Each layer that is off, with the first step, cause and remedy of its most harmful problem."""
    made = {event.layer: Onset(event.step) for event in events if event.made}
    problems = [p for p in problems_of(layers, events) if p.kind != "non_finite" or p.layers[0] in made]

    def concluded(layer: WatchedLayer) -> WatchedLayer:
        own = next((problem for problem in problems if layer.name in problem.layers), None)
        if not own:
            return layer
        onsets = {
            "stall": _stall_onset(layer),
            "input": layer.lost_digits.onset if layer.lost_digits else None,
        }
        first = made[layer.name] if own.kind == "non_finite" else onsets.get(own.kind, _kernel_onset(layer))
        step, explanation = first.step if first else None, own.explanation
        return replace(layer, first_step=step, cause=explanation.cause, remedy=explanation.remedy)

    return tuple(map(concluded, layers))
