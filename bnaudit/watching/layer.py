"""One layer's totals over a run. None of them grows with the steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from bnaudit.floats.formats import parse_format
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD
from bnaudit.results import worst_verdict
from bnaudit.results.measurement import why_inconclusive
from bnaudit.results.workloads import GRADES, Grading
from bnaudit.tracing.boundary import Formula
from bnaudit.tracing.call import CapturedCall
from bnaudit.watching.drift import ExactCopy
from bnaudit.watching.judging import Judged, headrooms, rough_statistics
from bnaudit.watching.layer_names import Site
from bnaudit.watching.records import Moment, Sample, WatchedLayer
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
    position: int  # the training step that it falls in
    facts: dict[str, str]
    headroom: float
    stream: "Stream"
    drift: float = 0.0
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
        first.step,
        max(first.grade, second.grade, key=GRADES.index),
        None if None in errors else max(error or 0.0 for error in errors),
        max(first.offset, second.offset),
        max(first.n, second.n),
        min(first.headroom, second.headroom),
        max(first.drift, second.drift),
    )


def _facts(call: CapturedCall, kernel: str) -> dict[str, str]:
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
    _ill_conditioned: str = ""  # where an input first was
    _pass: int = -1
    _seen: int = 0
    _units: int = 0
    _n: int = 0
    _judged: int = 0
    _unjudged: int = 0
    _rounds_first: bool = False
    _channels: set[int] = field(default_factory=set)
    _verdict: str = "unsupported"
    _errors: dict[str, float | None] = field(default_factory=dict)
    _rounding: float | None = None
    _worst: tuple[Grading, Taken] | None = None
    _headrooms: dict[str, float] = field(default_factory=dict)
    _history: list[Sample] = field(default_factory=list)
    _span: int = 1  # steps in each sample of the history

    def count(self, site: Site, call: CapturedCall, *, is_new_step: bool) -> Moment:
        """Take note of a call. Checkpointing makes one again, in the same step."""
        if (is_new_step and site.number != self._pass) or not self.steps[site.is_training]:
            self._pass = site.number
            self.steps[site.is_training] += 1
        mode = "train" if call.training else "eval"
        if call.x.numel() > math.prod(self.shapes.get(mode, (0,))):
            self.shapes[mode] = tuple(call.x.shape)
            self._units, self._n = max(self._units, call.units), max(self._n, call.n)
        self._seen += 1
        return Moment(self.steps[site.is_training] - 1, site.is_training)

    def take(
        self,
        call: CapturedCall,
        kernel: str,
        moment: Moment,
        stream: Stream,
        channels: int | Sequence[int] | None,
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
        position = self.steps[True] - 1 if self.steps[True] and not moment.training else moment.step
        facts, least = _facts(call, kernel), min(room.values(), default=math.inf)
        return Taken(call.part(channels), channels, moment, position, facts, least, stream)

    def record(self, taken: Taken, judged: Judged | None) -> Grading | None:
        taken.stream.owed.add("y")
        if judged is None:
            self._unjudged += not taken.overflowed
            return None
        grading = judged.grading
        errors = {name: None if e.fault else e.relative for name, e in judged.errors.items()}
        if taken.overflowed and not grading.trouble:
            output = next((n for n, t in judged.call.outputs.items() if not torch.isfinite(t).all()), "y")
            grading, errors[output] = Grading("broken", None, output, trouble="overflow"), None
        for name, error in errors.items():
            before = self._errors.get(name, 0.0)
            self._errors[name] = None if before is None or error is None else max(before, error)
        self._judged += 1
        self.op = judged.call.op
        taken.stream.judged.update(errors)
        if judged.ill_conditioned and not self._ill_conditioned:
            why = why_inconclusive(judged.ill_conditioned, judged.offset, judged.call.n)
            self._ill_conditioned = f"at {taken.moment}, {why}"
        self._rounds_first |= judged.rounds_before_weight
        self._channels.update(taken.channels)
        self._verdict = worst_verdict([self._verdict, *(error.verdict for error in judged.errors.values())])
        self._rounding = max(self._rounding or 0.0, judged.errors["y"].rounding)
        if self._worst is None or grading.rank > self._worst[0].rank:
            self._worst = grading, taken
        error = None if grading.trouble else grading.error or 0.0
        self._remember(
            Sample(
                taken.position,
                grading.grade,
                error,
                judged.offset,
                judged.call.n,
                taken.headroom,
                taken.drift,
            )
        )
        return grading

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
        if self._rounds_first:
            yield "it rounds before the weight, as Llama does, and is judged so"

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
        if self._ill_conditioned:
            yield self._ill_conditioned

    def result(self) -> WatchedLayer:
        grading, taken = self._worst or (Grading("not_run"), None)
        drift = self.exact_copy.worst()
        if drift and drift.matters and grading.grade == "accurate":
            grading = grading._replace(grade="degraded")
        nearest = min(self._headrooms, key=self._headrooms.__getitem__, default="")
        history = list(self._history)
        if drift and history:  # it is read between samples too
            at = max(0, sum(sample.step <= drift.step for sample in history) - 1)
            history[at] = replace(history[at], drift=max(history[at].drift, drift.shift))
        return WatchedLayer(
            self.name,
            self._judged,
            self._verdict,
            grading.grade,
            dict(self._errors),
            self.kind,
            self.op,
            **(taken.facts if taken else dict.fromkeys(("kernel", "dtype", "params", "layout"), "")),
            output=grading.output or "y",
            step=taken.moment.step if taken else 0,
            rounding=self._rounding,
            calls_seen=self._seen,
            channels=self._units,
            channels_judged=len(self._channels),
            offset=max((sample.offset for sample in history), default=0.0),
            n=self._n,
            headroom=self._headrooms.get(nearest, math.inf),
            nearest_overflow=nearest,
            shapes=dict(self.shapes),
            drift=drift,
            gaps=tuple(self._gaps()),
            doubts=tuple(self._doubts()),
            history=tuple(history),
        )
