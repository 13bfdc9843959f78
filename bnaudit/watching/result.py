"""A watch's findings at one time, as text and as JSON."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from bnaudit.cases.recipe import MODES
from bnaudit.norms.ops import BATCH_NORM, NORMS, OPS
from bnaudit.norms.outputs import FULL_SIZE
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import BROKEN_ABOVE, GRADES
from bnaudit.store.versioned import standard_json
from bnaudit.store.watches import FORMAT
from bnaudit.watching.records import NonFinite, Unseen, WatchedLayer
from bnaudit.wording import abridged_list, counted, duration, number, printable, relative, times

_SHOWN = 5  # lines of any one list; the report has the rest
_NEAR_OVERFLOW = 8  # a headroom under this is worth a line


def _harm(layer: WatchedLayer) -> tuple[int, float]:
    return GRADES.index(layer.grade), math.inf if layer.error is None else layer.error


def _by_reason(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """From names with their reasons to each reason with a list of its names."""
    groups = grouped(pairs, lambda pair: pair[1])
    return [(abridged_list([repr(name) for name, _ in own]), reason) for reason, own in groups.items()]


def _describe_error(layer: WatchedLayer) -> str:
    error = "NaN or inf" if layer.error is None else f"a relative error of {relative(layer.error)}"
    beside = f", where rounding alone costs {relative(layer.rounding)}" if layer.error is not None else ""
    how = f"{layer.kernel}, {layer.dtype}" + (
        f" with {layer.params} parameters" if layer.params != layer.dtype else ""
    )
    if OPS[layer.op].centred:
        how += f", |mean|/std up to {number(layer.offset)}"
    return (
        f"{layer.name!r} is {layer.grade}: {error} in {layer.output} at step {layer.step:,}{beside} "
        f"({how}, n = {layer.n:,})"
    )


@dataclass(frozen=True, repr=False)
class WatchResult:
    layers: tuple[WatchedLayer, ...]
    unseen: tuple[Unseen, ...]
    non_finite: tuple[NonFinite, ...]
    skipped_steps: int
    steps: dict[str, int]  # passes of the model, in `train` and in `eval`
    troubles: tuple[str, ...]  # of bnaudit's own, which cost it some calls
    worst_call: dict[str, Any] | None
    ended: str  # `finished`, `running`, or what stopped the run
    seconds: float
    own_seconds: float
    ops: tuple[str, ...] = (BATCH_NORM,)
    is_cut_off: bool = False  # by a signal or an exec; or this was saved in case it would be
    rank: int | None = None
    command: str = ""
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def subject(self) -> str:
        return OPS[self.ops[0]].title.replace(" ", "-") if len(self.ops) == 1 else "normalisation"

    @property
    def judged(self) -> list[WatchedLayer]:
        """The worst first."""
        return sorted((layer for layer in self.layers if layer.calls), key=_harm, reverse=True)

    @property
    def faults(self) -> list[str]:
        made = [event for event in self.non_finite if event.made]
        lines = [event.describe() for event in made]
        for layer in self.judged:
            is_told = any(event.layer == layer.name for event in made) and layer.error is None
            if any(sample.grade != "accurate" for sample in layer.history) and not is_told:
                lines.append(_describe_error(layer))
            if layer.drift and layer.drift.matters:
                lines.append(f"in {layer.name!r}, {layer.drift.describe()} ({layer.params} statistics)")
        return lines

    @property
    def doubts(self) -> list[str]:
        """Why the run cannot pass, even if no fault was found."""
        unseen = ((entry.name, entry.reason) for entry in self.unseen if entry.ran)
        of_layers = ((layer.name, doubt) for layer in self.layers for doubt in layer.doubts)
        lines = [f"{names} cannot be vouched for: {why}" for names, why in _by_reason([*unseen, *of_layers])]
        lines += [f"bnaudit itself failed on some calls, and left them out: {each}" for each in self.troubles]
        if self.is_cut_off:
            how = "is still going, or was killed" if self.ended == "running" else f"was ended by {self.ended}"
            lines.append(f"the run {how}, so this covers only its start")
        return lines

    @property
    def failures(self) -> tuple[str, ...]:
        nothing = [] if self.judged else [f"no {self.subject} call was judged"]
        return (*self.faults, *self.doubts, *nothing)

    @property
    def outcome(self) -> str:
        return "fail" if self.faults else "inconclusive" if self.failures else "pass"

    @property
    def headline(self) -> str:
        judged = self.judged
        made = (event.layer for event in self.non_finite if event.made)
        at_fault = list(dict.fromkeys([*made, *(each.name for each in judged if each.grade != "accurate")]))
        layers = counted(len({*(layer.name for layer in judged), *at_fault}), f"{self.subject} layer")
        if at_fault:
            verb, names = "is" if len(at_fault) == 1 else "are", abridged_list(list(map(repr, at_fault)))
            return f"{len(at_fault):,} of {layers} {verb} not accurate: {names}."
        if not judged:
            hint = "" if self.doubts or len(self.ops) == len(NORMS) else " For other norms, use --op."
            return f"No {self.subject} call was judged, so this run shows nothing.{hint}"
        if self.doubts:
            return f"Inconclusive. No fault was found in {layers}, but not all that ran could be judged."
        worst = max(judged, key=lambda layer: layer.error or 0)
        return (
            f"{layers}, accurate on every call that was judged. The largest relative error is "
            f"{relative(worst.error)}, in {worst.output} of {worst.name!r}."
        )

    @property
    def remarks(self) -> list[str]:
        """What a reader should know, though it is no fault of batch norm's."""
        lines = [f"The first NaN or inf: {event.describe()}." for event in self.non_finite if not event.made]
        if self.skipped_steps:
            lines.append(
                f"Gradients overflowed in {counted(self.skipped_steps, 'step')} and never reached the "
                "weights, as when loss scaling skips a step. That is no fault."
            )
        for layer in (each for each in self.judged if each.grade == "accurate"):
            if lost := {
                n: error
                for n, error in layer.errors.items()
                if n in FULL_SIZE and (error or 0) > BROKEN_ABOVE
            }:
                name, error = next(iter(lost.items()))
                lines.append(
                    f"{name} of {layer.name!r} is off by {relative(error)}, through no fault of the "
                    f"kernel's: it underflows {layer.dtype}, or cancels."
                )
        near = sorted(
            (each for each in self.judged if each.headroom < _NEAR_OVERFLOW), key=lambda each: each.headroom
        )
        lines += [
            f"{each.nearest_overflow} of {each.name!r} overflows if values grow {times(each.headroom)}."
            for each in near[:1]
            if each.headroom > 1
        ]
        return lines

    @property
    def gaps(self) -> list[str]:
        unseen = _by_reason((entry.name, entry.reason) for entry in self.unseen if not entry.ran)
        of_layers = _by_reason((layer.name, gap) for layer in self.layers for gap in layer.gaps)
        return [
            *(f"Not seen: {names}: {reason}." for names, reason in unseen),
            *(f"In {names}, {gap}." for names, gap in of_layers),
        ]

    @property
    def scope(self) -> str:
        steps = [counted(count, f"{MODES[mode]} step") for mode, count in self.steps.items() if count]
        calls, seen = (sum(getattr(layer, name) for layer in self.layers) for name in ("calls", "calls_seen"))
        ending = f" The run ended with {self.ended}."
        if self.ended == "finished" or self.is_cut_off:
            ending = ""
        elif self.ended == "running":
            ending = " The run is still going."
        judged = f"{calls:,} of {counted(seen, 'call')} judged, each in part"
        counts = f"{' and '.join(steps)}, each a forward pass: {judged}. " if steps else ""
        return f"{counts}Watching took {duration(self.own_seconds)} of {duration(self.seconds)}.{ending}"

    @property
    def reasons(self) -> list[str]:
        """The faults and doubts as sentences."""
        return [f"{line[0].upper()}{line[1:]}." for line in (*self.faults, *self.doubts)]

    def _lines(self) -> Iterator[str]:
        speaker = "bnaudit watch" if self.rank is None else f"bnaudit watch, rank {self.rank}"
        yield f"{speaker}: {self.headline}"
        for lines in (self.reasons, self.remarks, self.gaps):
            yield from (f"  {line}" for line in lines[:_SHOWN])
            if len(lines) > _SHOWN:
                yield f"  and {len(lines) - _SHOWN:,} more"
        yield f"  {self.scope}"

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def summary(self) -> dict[str, Any]:
        shapes = {
            op: {mode: list(dict.fromkeys(x.shapes[mode] for x in own if mode in x.shapes)) for mode in MODES}
            for op, own in grouped(self.layers, lambda layer: layer.op).items()
        }
        verdict = {"outcome": self.outcome, "passed": not self.failures, "failures": self.failures}
        whole = {**verdict, **asdict(self), "shapes": shapes}
        return FORMAT.header() | {key: standard_json(value) for key, value in whole.items()}
