"""What a watch finds, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.tracing.drift import STALL_LIMIT
from bnaudit.wording import counted, number


class Moment(NamedTuple):
    """A pass of the model, counted from 0 in training and in eval apart."""

    step: int
    training: bool = True

    def __str__(self) -> str:
        return f"{'' if self.training else 'eval '}step {self.step:,}"


@dataclass(frozen=True)
class Sample:
    """The worst of a layer's judged calls from one step up to that of the next sample."""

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

    @property
    def matters(self) -> bool:
        return self.shift > STALL_LIMIT

    def describe(self) -> str:
        return (
            f"{self.statistic} {'stalls' if self.stalled else 'drifts'}: at step {self.step:,}, channel "
            f"{self.channel} holds {self.got:.6g} where an exact copy holds {self.exact:.6g}, "
            f"which moves y by {number(self.shift)} std"
        )


@dataclass(frozen=True)
class NonFinite:
    """A NaN or inf, where a batch norm first met it."""

    layer: str
    step: int
    training: bool
    made: bool  # from finite inputs; otherwise it was received
    tensor: str
    backward: bool = False
    detail: str = ""
    op: str = BATCH_NORM

    def describe(self) -> str:
        where = f"at {Moment(self.step, self.training)}{', in the backward pass' if self.backward else ''}"
        what = f"NaN or inf in {self.tensor}"
        event = f"made {what} from finite inputs" if self.made else f"received {what}, and did not make it,"
        return f"{OPS[self.op].title} {self.layer!r} {event} {where}{self.detail}"


@dataclass(frozen=True)
class Unseen:
    """A layer, or some calls, that were not judged."""

    name: str
    kind: str
    reason: str
    ran: bool  # or may have, as a watched op, so that the run cannot pass


@dataclass(frozen=True)
class WatchedLayer:
    """One layer over the run. Each figure is the worst of the calls and channels that were judged."""

    name: str
    calls: int  # judged
    verdict: str  # of the kernel, by the sweep's measure; `unsupported` if no call was judged
    grade: str  # as for a workload, and also for a drift or an overflow
    errors: dict[str, float | None]  # relative, by output. None where it had NaN or inf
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
    doubts: tuple[str, ...] = field(repr=False)  # why it cannot pass, whatever its grade
    history: tuple[Sample, ...] = field(repr=False)

    @property
    def error(self) -> float | None:
        """The one figure beside its grade."""
        return self.errors.get(self.output)

    @property
    def coverage(self) -> str:
        calls = f"{self.calls:,} of {counted(self.calls_seen, 'call')}"
        return f"{calls}, {self.channels_judged:,} of {counted(self.channels, OPS[self.op].unit)}"
