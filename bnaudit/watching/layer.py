"""One layer's totals over a run. None of them grows with the steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.floats.formats import parse_format
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD
from bnaudit.results import OutputError, worst_verdict
from bnaudit.results.measurement import why_inconclusive
from bnaudit.results.workloads import GRADES, Grading, grade_of
from bnaudit.tracing.boundary import Formula
from bnaudit.tracing.call import OWN_CODE, CapturedCall
from bnaudit.watching.drift import ExactCopy
from bnaudit.watching.judging import Judged, cost_of_rounding_x, headrooms, is_slight, rough_statistics
from bnaudit.watching.layer_names import Site
from bnaudit.watching.records import Explanation, LostDigits, Moment, Onset, Sample, WatchedLayer, WorstFacts
from bnaudit.watching.replay.base import Replay
from bnaudit.watching.replay.plain_norms import NormReplay, Source
from bnaudit.watching.replay.references import Reference
from bnaudit.wording import counted, joined

MOST_SAMPLES = 128
_ELEMENTS = 1 << 19  # in the channels of one sample, within the next two bounds
_FEWEST_CHANNELS, _MOST_CHANNELS = 2, 16
WHOLE = 1 << 22  # elements, up to which all rows are taken, as the gradients of their parameters need
_MOST_RETRIES = 32  # of a stream's gradients. Loss scaling starts at 2^16, and halves at each overflow


@dataclass(eq=False)
class Taken:
    """A few channels of one call, on the host, while its gradients may yet come."""

    call: CapturedCall | None  # None once it is judged
    channels: Sequence[int]
    moment: Moment
    facts: dict[str, str]
    headroom: float
    stream: "Stream"
    source: Source  # what it takes to make the call again
    overflowed: bool = False  # its outputs hold NaN or inf, rightly or not


@dataclass(eq=False)
class Stream:
    """A layer's calls of one kind, such as training in bf16, which are sampled on their own."""

    due: int = 0  # the first step that may be sampled
    seconds: float = 0.0
    next_channel: int = 0
    waiting: Taken | None = None
    formula: Formula | None = None  # of a layer that is read at its boundary
    owed: set[str] = field(default_factory=set)  # the outputs that it has given
    judged: set[str] = field(default_factory=set)
    retries: int = 0
    blank: CapturedCall | None = None  # its latest call, without values
    reference: Reference | None = None  # of a layer that is no plain norm

    @property
    def unjudged(self) -> list[str]:
        return [name for name in ("y", *BACKWARD) if name in self.owed - self.judged]

    @property
    def can_retry(self) -> bool:
        return self.retries < _MOST_RETRIES

    @property
    def is_behind(self) -> bool:
        """Whether its next call is to be sampled whatever that costs, since an output was never judged."""
        return self.can_retry and not self.owed <= self.judged


def _merged(first: Sample, second: Sample) -> Sample:
    errors = first.error, second.error
    return Sample(
        max(first, second, key=lambda each: math.inf if each.error is None else each.error).step,
        max(first.grade, second.grade, key=GRADES.index),
        None if None in errors else max(error or 0.0 for error in errors),
        max(first.offset, second.offset),
        max(first.n, second.n),
        min(first.headroom, second.headroom),
    )


def facts_of(call: CapturedCall, kernel: str) -> dict[str, str]:
    vector = call.vectors.get("running_mean", call.vectors.get("weight", call.x))
    dtype, params = (parse_format(tensor.dtype).name for tensor in (call.x, vector))
    return {"kernel": kernel, "dtype": dtype, "params": params, "layout": call.layout}


@dataclass(eq=False)
class LayerWatch:
    name: str
    kind: str
    op: str
    streams: dict[object, Stream] = field(default_factory=dict)
    exact_copy: ExactCopy = field(default_factory=ExactCopy)
    rests_until: int = 0  # the step from which its running statistics are followed again
    steps: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})  # by whether in training
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the largest, in `train` and `eval`
    has_heard_gradients: bool = False
    has_own_backward: bool = False  # an autograd.Function gives them, where they cannot be heard
    has_odd_statistics: bool = False  # it keeps them itself, and they are no moving averages
    may_stall_unseen: bool = False  # it keeps them in 16 bits, and its momentum is not known
    stall_source: Source | None = None  # of a hand-written layer
    is_off_in_forward: bool = False
    is_module: bool = False
    worst_call: Replay | None = None  # on which its kernel was off
    lost_digits: LostDigits | None = None
    explanations: dict[str, Explanation] = field(default_factory=dict)  # by the kind of problem
    remarks: set[str] = field(default_factory=set)  # on how it was judged
    _onsets: dict[str, Onset] = field(default_factory=dict)  # of a slight error, and of a larger one
    _sound_at: dict[tuple[str, bool], int] = field(
        default_factory=dict
    )  # by the kind of problem, and the mode
    _ill_conditioned: str = ""  # where an input first was
    _pass: int = -1
    _is_counted: bool = False  # its latest call was, as routine
    _seen: int = 0
    _units: int = 0
    _n: int = 0
    _judged: int = 0
    _unjudged: int = 0
    _channels: set[int] = field(default_factory=set)
    _verdict: str = "unsupported"
    _errors: dict[str, float | None] = field(default_factory=dict)
    _rounding: float | None = None
    _worst: tuple[Grading, Moment, dict[str, str], WorstFacts] | None = None
    _headrooms: dict[str, float] = field(default_factory=dict)
    _history: list[Sample] = field(default_factory=list)
    _span: int = 1  # steps in each sample of the history

    def count(self, site: Site, call: CapturedCall, *, is_new_step: bool) -> Moment:
        """Take note of a call. Checkpointing makes one again, in the same step."""
        is_counted, self._is_counted = self._is_counted and site.during.number == self._pass, False
        if (is_new_step and site.during.number != self._pass) or not self.steps[site.is_training]:
            self._pass = site.during.number
            self.steps[site.is_training] += 1
        mode = "train" if call.training else "eval"
        if call.x.numel() > math.prod(self.shapes.get(mode, (0,))):
            self.shapes[mode] = tuple(call.x.shape)
            self._units, self._n = max(self._units, call.units), max(self._n, call.n)
        self._seen, self.is_module = self._seen + (not is_counted), site.is_module
        return Moment(self.steps[site.is_training] - 1, site.is_training)

    def count_in(self, training_pass: int) -> bool:
        """Count a call like the last, unless the layer has run in this pass, so that the next may be on."""
        if is_new := training_pass != self._pass:
            self._pass, self._seen, self._is_counted = training_pass, self._seen + 1, True
            self.steps[True] += 1
        return is_new

    def take(
        self,
        call: CapturedCall,
        kernel: str,
        moment: Moment,
        stream: Stream,
        channels: int | Sequence[int] | None,
        model: Callable[[], nn.Module | None] | None = None,
    ) -> Taken:
        """Copy the channels that are named; or else the next few in turn, and the one furthest from 0."""
        (mean, var), width = rough_statistics(call), call.units
        if channels is None and not OPS[call.op].has_channels and call.x.numel() <= WHOLE:
            channels = range(width)
        if not isinstance(channels, Sequence):
            count = (
                channels
                or max(_FEWEST_CHANNELS, min(_MOST_CHANNELS, _ELEMENTS * width // call.x.numel())) - 1
            )
            turn = [(stream.next_channel + k) % width for k in range(min(count, width))]
            stream.next_channel = turn[-1] + 1
            channels = sorted({*turn, int((mean.square() / (var + call.eps)).nan_to_num(0).argmax())})
        room = headrooms(call, var)
        self._headrooms |= {name: min(each, self._headrooms.get(name, each)) for name, each in room.items()}
        self._note_rounding(call, moment, mean, var, model() if model else None)
        facts, least = facts_of(call, kernel), min(room.values(), default=math.inf)
        return Taken(
            call.part(channels), channels, moment, facts, least, stream, Source.of(call, stream.formula)
        )

    def _began(self, kind: str, moment: Moment, is_off: bool) -> Onset | None:
        if not is_off:
            self._sound_at[kind, moment.training] = moment.step
        return Onset(*moment, self._sound_at.get((kind, moment.training))) if is_off else None

    def _note_rounding(
        self, call: CapturedCall, moment: Moment, mean: Tensor, var: Tensor, model: nn.Module | None
    ) -> None:
        error, dtype = cost_of_rounding_x(call, mean, var, model)
        onset = self._began("input", moment, error > 0)
        if onset and (not (before := self.lost_digits) or error > before.error):
            offset = float((mean.abs() / (var + call.eps).sqrt())[var > 0].nan_to_num(0).max())
            self.lost_digits = LostDigits(
                error, offset, parse_format(dtype).name, before.onset if before else onset
            )

    def record(self, taken: Taken, judged: Judged | None) -> Grading | None:
        taken.stream.owed.add("y")
        if judged is None:
            self._unjudged += not taken.overflowed
            return None
        grading, errors = judged.grading, dict(judged.errors)
        if taken.overflowed and not grading.trouble:
            output = next((n for n, t in judged.call.outputs.items() if not torch.isfinite(t).all()), "y")
            grading = Grading("broken", None, output, trouble="overflow")
        self.op = judged.call.op
        taken.stream.judged.update(errors)
        if judged.ill_conditioned:
            self.doubt(taken.moment, why_inconclusive(judged.ill_conditioned, judged.offset, judged.call.n))
        if judged.rounds_before_weight:
            self.remarks.add("it rounds before the weight, as Llama does, and is judged so")
        self._channels.update(taken.channels)
        worst = WorstFacts(taken.moment.training, judged.offset, judged.call.n)
        if self.add(grading, errors, taken.moment, taken.facts, worst, taken.headroom):
            self.worst_call = NormReplay(judged.call, taken.source, judged.rounds_before_weight)
        return grading

    def doubt(self, moment: Moment, why: str) -> None:
        self._ill_conditioned = self._ill_conditioned or f"at {moment}, {why}"

    def add(
        self,
        grading: Grading,
        errors: Mapping[str, OutputError],
        moment: Moment,
        facts: dict[str, str],
        worst: WorstFacts,
        headroom: float = math.inf,
    ) -> bool:
        """Count a judged call. Says whether it is off, and the worst so far."""
        for name, error in errors.items():
            before = self._errors.get(name, 0.0)
            is_finite = not error.fault and not (grading.trouble and name == grading.output)
            self._errors[name] = max(before, error.relative) if before is not None and is_finite else None
        self._judged += 1
        self._verdict = worst_verdict([self._verdict, *(error.verdict for error in errors.values())])
        self._rounding = max(self._rounding or 0.0, errors["y"].rounding)
        is_off = grading.grade != "accurate"
        self.is_off_in_forward |= grade_of("y", errors["y"], errors["y"].rounding).grade != "accurate"
        is_harmful = is_off and not is_slight(grading.error, errors["y"].rounding)
        for kind, holds in (("slight", is_off), ("kernel", is_harmful)):
            onset, first = self._began(kind, moment, holds), self._onsets.get(kind)
            if onset and (not first or (onset.training == first.training and onset.step < first.step)):
                self._onsets[kind] = onset
        if is_worst := self._worst is None or grading.rank > self._worst[0].rank:
            self._worst = grading, moment, facts, replace(worst, error=grading.error)
        step = self.steps[True] - 1 if self.steps[True] and not moment.training else moment.step
        size = None if grading.trouble else grading.error or 0.0
        self._remember(Sample(step, grading.grade, size, worst.offset, worst.n, headroom))
        return is_worst and is_off

    @property
    def worst_grading(self) -> Grading:
        return self._worst[0] if self._worst else Grading("not_run")

    @property
    def code(self) -> tuple[object, ...]:
        """Layers for which this is equal run the same code, and are off in the same pass."""
        facts = self._worst[2] if self._worst else {}
        return self.kind, self.op, self.is_module, *facts.values(), self.worst_grading.output.startswith("d")

    @property
    def is_hand_written(self) -> bool:
        return bool(self._worst and self._worst[2]["kernel"] == OWN_CODE)

    @property
    def worst_moment(self) -> Moment:
        return self._worst[1] if self._worst else Moment(0)

    def _remember(self, sample: Sample) -> None:
        samples = sorted([*self._history, sample], key=lambda each: each.step)
        while True:
            by_span: dict[int, Sample] = {}
            for each in samples:
                key = each.step // self._span
                by_span[key] = _merged(by_span[key], each) if key in by_span else each
            if len(by_span) <= MOST_SAMPLES:
                self._history = list(by_span.values())
                return
            self._span *= 2

    def _gaps(self) -> Iterator[str]:
        if self._unjudged:
            yield f"{counted(self._unjudged, 'sampled call')} had no exact answer"
        if (
            OPS[self.op].spans_batch
            and "train" in self.shapes
            and any(s.formula for s in self.streams.values())
        ):
            yield "its running statistics were judged only to 1%, since it updates them by its own rule"
        yield from sorted(self.remarks)

    def _doubts(self) -> Iterator[str]:
        unjudged = dict.fromkeys(name for stream in self.streams.values() for name in stream.unjudged)
        if "y" in unjudged:
            yield "its input held NaN or inf on every sampled call of one kind, so there was no exact answer"
        elif unjudged:
            yield f"{joined(list(unjudged))} could not be judged on any sampled call; watch more steps"
        if self.has_own_backward and not self.has_heard_gradients:
            yield "its gradients come from an autograd.Function of its own, where they cannot be seen"
        if self.has_odd_statistics:
            yield "its running statistics are not moving averages of the batch's, by its momentum"
        if self._seen and not self._judged and not unjudged:
            yield "no call of it could be judged"
        if self.may_stall_unseen:
            yield (
                "its 16-bit running statistics may stall, which cannot be seen without a `momentum` attribute"
            )
        if self._ill_conditioned:
            yield self._ill_conditioned

    def result(self) -> WatchedLayer:
        grading, drift, lost = self.worst_grading, self.exact_copy.worst(), self.lost_digits
        if ((drift and drift.matters) or lost) and grading.grade == "accurate":
            grading = grading._replace(grade="degraded")
        nearest, history = min(self._headrooms, key=self._headrooms.__getitem__, default=""), self._history
        facts: dict[str, Any] = (
            self._worst[2] if self._worst else dict.fromkeys(("kernel", "dtype", "params", "layout"), "")
        )
        shifts = drift.history if drift else ()
        history = [
            replace(s, drift=next((d for at, d in reversed(shifts) if at <= s.step), 0.0)) for s in history
        ]
        explained = defaultdict(Explanation, self.explanations)
        return WatchedLayer(
            self.name,
            self._judged,
            self._verdict,
            grading.grade,
            dict(self._errors),
            self.kind,
            self.op,
            **facts,
            output=grading.output or "y",
            step=self.worst_moment.step,
            rounding=self._rounding,
            calls_seen=self._seen,
            channels=self._units,
            channels_judged=len(self._channels),
            offset=max((sample.offset for sample in history), default=0.0),
            n=self._n,
            headroom=self._headrooms.get(nearest, math.inf),
            nearest_overflow=nearest,
            shapes=dict(self.shapes),
            drift=drift and replace(drift, explanation=explained["stall"]),
            onset=self._onsets.get("kernel", self._onsets.get("slight")),
            worst=self._worst[3] if self._worst else None,
            explanation=explained["kernel"],
            lost_digits=lost and replace(lost, explanation=explained["input"]),
            gaps=tuple(self._gaps()),
            doubts=tuple(self._doubts()),
            history=tuple(history),
        )
