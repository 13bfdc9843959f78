"""Following a layer's running statistics against an exact copy, a few channels at a time.

The copy is kept as its gap from the layer's own: gap = (1 - momentum) * gap + this update's error.
That stays right when something else sets them between calls, as DistributedDataParallel does.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.drift import STALL_LIMIT, shifts
from bnaudit.watching.judging import rough_statistics
from bnaudit.watching.records import Drift

_ELEMENTS = 1 << 14  # that are read on each call, unless one channel has more
_SETTLING = 5  # times 1 / momentum steps, in which a gap reaches 99% of its last size
_SHORTEST_WINDOW = 50
_READ_EVERY = 64  # steps, since reading waits for the device
_MOST_POINTS = 256


def _both(tensors: dict[str, Tensor], channels: Tensor) -> Tensor:
    return torch.stack([tensors[name] for name in RUNNING_STATISTICS])[:, channels]


def _wide(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # that device has no float64


@dataclass(frozen=True, eq=False)
class FirstOfWindow:
    call: CapturedCall  # a few of its channels
    steps: int  # in which a stall shows


class _Window:
    """Some channels, over enough steps for a stall to show."""

    def __init__(self, call: CapturedCall, channels: list[int]) -> None:
        self.channels, self.steps, self.eps = channels, 0, call.eps
        self.length = max(_SHORTEST_WINDOW, _SETTLING / call.momentum)
        self.index = torch.tensor(channels, device=call.x.device)
        self.gap = torch.zeros_like(_wide(_both(call.vectors, self.index)))
        self.unmoved = torch.zeros_like(self.gap)
        self.unread: list[tuple[int, Tensor, Tensor]] = []  # the step, the layer's statistics, and the gap
        self.first: FirstOfWindow | None = None  # of its calls with 16-bit statistics

    def take(self, call: CapturedCall, step: int) -> None:
        if not self.first and call.vectors["running_mean"].itemsize == 2:
            self.first = FirstOfWindow(call.part(self.channels), int(self.length))
        axes = (*([0] if call.grouping.spans_batch else []), *range(2, call.x.ndim))
        var, mean = torch.var_mean(_wide(call.x[:, self.index]), axes)
        if not call.grouping.spans_batch:  # an instance norm tracks the average over its samples
            var, mean = var.mean(0), mean.mean(0)
        before, now = _wide(_both(call.vectors, self.index)), _wide(_both(call.outputs, self.index))
        exact = (before - self.gap).lerp_(torch.stack([mean, var]), call.momentum)
        self.gap = (now - exact).nan_to_num_(0, 0, 0)  # a NaN is reported on its own
        self.unmoved += now == before
        self.unread.append((step, now, self.gap))
        self.steps += 1

    def read(self) -> list[Drift]:
        """The furthest channel at each step since the last time."""
        steps, *tensors = zip(*self.unread, strict=True)
        self.unread = []
        now, gap = (torch.stack(each, 1).cpu() for each in tensors)
        each, unmoved = shifts(now, now - gap, self.eps).nan_to_num(0, 0, 0).numpy(), self.unmoved.tolist()
        got, exact, drifts = now.numpy(), (now - gap).numpy(), []
        for row, step in enumerate(steps):
            which, channel = divmod(int(each[:, row].argmax()), len(self.channels))
            shift, *figures = (float(array[which, row, channel]) for array in (each, got, exact))
            place = RUNNING_STATISTICS[which], self.channels[channel], step
            drifts.append(
                Drift(shift, *place, figures[0], figures[1], unmoved[which][channel] > self.steps / 2)
            )
        return drifts


class ExactCopy:
    def __init__(self) -> None:
        self._window: _Window | None = None
        self._worst: Drift | None = None
        self._first_step: int | None = None
        self._history: dict[int, tuple[int, float]] = {}  # the worst of each span of steps
        self._next_channel, self._steps, self._span = 0, 0, 1
        self.worst_window: FirstOfWindow | None = None

    @property
    def is_following(self) -> bool:
        return self._window is not None

    def take(self, call: CapturedCall, step: int) -> None:
        """Follow one update. The window ends by itself."""
        if self._window is None or self._window.index.device != call.x.device:
            self._read()
            self._window = _Window(call, self._channels(call))
        self._window.take(call, step)
        self._steps += 1
        if (is_over := self._window.steps >= self._window.length) or len(self._window.unread) >= _READ_EVERY:
            self._read()
        self._window = None if is_over else self._window

    def _channels(self, call: CapturedCall) -> list[int]:
        """The one whose mean is hardest to hold, and the next few in turn."""
        (mean, var), width = rough_statistics(call), call.x.shape[1]
        count, start = min(width, math.ceil(_ELEMENTS / call.n)), self._next_channel
        self._next_channel += count
        likeliest = int((mean.square() / (var + call.eps)).nan_to_num(0).argmax())
        return list(dict.fromkeys([likeliest, *((start + k) % width for k in range(count))]))

    def _read(self) -> None:
        if self._window is None or not self._window.unread:
            return
        points = list(self._history.values())
        for now in self._window.read():
            points.append((now.step, now.shift))
            if self._first_step is None and now.shift > STALL_LIMIT:
                self._first_step = now.step
            if self._worst is None or now.shift > self._worst.shift:
                self._worst, self.worst_window = now, self._window.first
        while points[-1][0] // self._span > _MOST_POINTS:
            self._span *= 2
        self._history = {point[0] // self._span: point for point in sorted(points, key=lambda each: each[1])}

    def worst(self) -> Drift | None:
        self._read()
        history = tuple(sorted(self._history.values()))
        return self._worst and replace(
            self._worst, steps_followed=self._steps, first_step=self._first_step, history=history
        )
