"""What a watch finds, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.wording import counted, digits, number

OUTPUT = "output"  # the tensor of a NaN that no norm met


class Moment(NamedTuple):
    """A pass of the model, counted from 0 in training and in eval apart."""

    step: int
    training: bool = True

    def __str__(self) -> str:
        return f"{'' if self.training else 'eval '}step {self.step:,}"


@dataclass(frozen=True)
class Fix:
    """A change to the user's script, which removed the fault when it was tried."""

    words: str
    code: str
    tried: str  # on what, and with what result


@dataclass(frozen=True)
class Explanation:
    cause: str = "unknown"  # a sweep's, or one of those in docs/watch.md
    words: str = ""
    fixes: tuple[Fix, ...] = ()
    hint: str = ""  # advice that could not be tried

    @property
    def remedy(self) -> str | None:
        return "\n".join([*(f"{fix.words}\n{fix.code}" for fix in self.fixes[:1]), self.hint]).strip() or None


@dataclass(frozen=True)
class Onset:
    """The first sampled call on which something was off."""

    step: int
    training: bool = True
    sound_at: int | None = None  # the step of the sample before it

    def __str__(self) -> str:
        moment = Moment(self.step, self.training)
        if self.sound_at is not None and self.sound_at < self.step - 1:
            return f"from {moment}, or a little earlier; it was fine at step {self.sound_at:,}"
        return f"from {moment}"


@dataclass(frozen=True)
class WorstFacts:
    """Of the call on which a layer's kernel was furthest off."""

    training: bool
    offset: float
    n: int
    error: float | None = None  # relative. None for NaN or inf


@dataclass(frozen=True)
class LostDigits:
    """What rounding a layer's input has cost its output, before any arithmetic."""

    error: float  # relative, as estimated from each channel's or row's mean and variance
    offset: float
    dtype: str
    onset: Onset
    explanation: Explanation = Explanation()


@dataclass(frozen=True)
class Sample:
    """The worst of a layer's judged calls over a few steps."""

    step: int
    grade: str
    error: float | None  # relative, of the worst output. None for NaN or inf
    offset: float  # |mean| / sqrt(var + eps)
    n: int
    headroom: float  # the factor by which values may grow before one overflows
    drift: float = 0.0


@dataclass(frozen=True)
class Drift:
    """The furthest that a layer's running statistics were from an exact copy's."""

    shift: float  # of a normalised value, in standard deviations
    statistic: str
    channel: int
    step: int
    got: float
    exact: float
    stalled: bool  # most of its updates were lost
    steps_followed: int = 0
    first_step: int | None = None  # at which it was over the limit
    history: tuple[tuple[int, float], ...] = ()  # steps, each with the shift
    explanation: Explanation = Explanation()

    @property
    def matters(self) -> bool:
        return self.shift > STALL_LIMIT

    def describe(self, layer: str = "") -> str:
        where = f"{self.statistic}[{self.channel}]{layer and f' of {layer!r}'}"
        return (
            f"At step {self.step:,}, {where} is {digits(self.got, self.exact)}, but should be "
            f"{digits(self.exact, self.got)}, which moves its output in eval mode by "
            f"{number(self.shift)} standard deviations."
        )


@dataclass(frozen=True)
class NonFinite:
    """A NaN or inf, where it was first seen."""

    layer: str
    step: int
    training: bool
    made: bool  # from finite inputs; otherwise it was received
    tensor: str
    backward: bool = False
    detail: str = ""
    op: str = BATCH_NORM
    outputs_spoiled: int = 0  # steps of its mode in which the model's output held one, and the last of them
    last_spoiled: int = 0
    origin: str = ""  # the module that made it, where a replay showed that
    explanation: Explanation = Explanation()

    def describe(self) -> str:
        where = f"at {Moment(self.step, self.training)}{', in the backward pass' if self.backward else ''}"
        if self.tensor == OUTPUT:
            return f"the model's output held NaN or inf {where}, though no norm had received any"
        what = f"NaN or inf in {self.tensor}"
        received = f"received {what}," if self.backward else f"was the first norm to receive {what},"
        event = f"made {what} from finite inputs" if self.made else received
        return f"{OPS[self.op].title} {self.layer!r} {event} {where}{self.detail}"


@dataclass(frozen=True)
class Unseen:
    """A layer, or some calls, that were not judged."""

    name: str
    kind: str
    reason: str
    ran: bool = False  # or may have, as a watched op, so that the run cannot pass


@dataclass(frozen=True)
class WatchedLayer:
    """One layer over the run. Each figure is the worst of the calls and channels that were judged."""

    name: str
    calls: int  # judged
    verdict: str  # of the kernel, by the sweep's measure; `unsupported` if no call was judged
    grade: str  # as for a workload, and also for a drift, an overflow or lost digits
    errors: dict[str, float | None]  # relative, by output. None where it had NaN or inf
    first_step: int | None = field(default=None, kw_only=True)  # these three are of its most harmful problem
    cause: str | None = field(default=None, kw_only=True)
    remedy: str | None = field(default=None, kw_only=True, repr=False)
    kind: str = field(repr=False)
    op: str = field(repr=False)
    kernel: str = field(repr=False)  # this and the next five are of the worst call
    dtype: str = field(repr=False)
    params: str = field(repr=False)  # the format of its vectors
    layout: str = field(repr=False)
    output: str = field(repr=False)
    step: int = field(repr=False)
    rounding: float | None = field(repr=False)  # the error of y from rounding alone
    calls_seen: int = field(repr=False)
    channels: int = field(repr=False)  # or for another op, its groups or its rows
    channels_judged: int = field(repr=False)
    offset: float = field(repr=False)
    n: int = field(repr=False)
    headroom: float = field(repr=False)
    nearest_overflow: str = field(repr=False)  # the tensor that has that headroom
    shapes: dict[str, tuple[int, ...]] = field(repr=False)  # the largest, in `train` and in `eval`
    drift: Drift | None = field(repr=False)
    gaps: tuple[str, ...] = field(repr=False)  # the limits of its grade
    history: tuple[Sample, ...] = field(repr=False)
    doubts: tuple[str, ...] = field(default=(), repr=False)  # why it cannot pass, whatever its grade
    onset: Onset | None = field(default=None, repr=False)  # this and the next two are of its kernel's error
    worst: WorstFacts | None = field(default=None, repr=False)
    explanation: Explanation = field(default=Explanation(), repr=False)
    lost_digits: LostDigits | None = field(default=None, repr=False)

    @property
    def error(self) -> float | None:
        """The one figure beside its grade."""
        return self.worst.error if self.worst and self.onset else self.errors.get(self.output)

    @property
    def coverage(self) -> str:
        calls = f"{self.calls:,} of {counted(self.calls_seen, 'call')}"
        return f"{calls}, {self.channels_judged:,} of {counted(self.channels, OPS[self.op].unit)}"


@dataclass(frozen=True, repr=False)
class WatchRecord:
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
    is_compiled: bool = False  # in part, by torch.compile
    rank: int | None = None
    command: str = ""
    environment: dict[str, str] = field(default_factory=dict)
