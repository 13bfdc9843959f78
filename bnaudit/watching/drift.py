"""Following a layer's running statistics against an exact copy, a few channels at a time.

The copy is kept as its gap from the layer's own: gap = (1 - momentum) * gap + this update's error.
That stays right when something else sets them between calls, as DistributedDataParallel does.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.drift import shifts
from bnaudit.watching.judging import rough_statistics
from bnaudit.watching.records import Drift

_ELEMENTS = 1 << 14  # that are read on each call, unless one channel has more
_SETTLING = 5  # times 1 / momentum steps, in which a gap reaches 99% of its last size
_SHORTEST_WINDOW = 50


def _both(tensors: dict[str, Tensor], channels: Tensor) -> Tensor:
    return torch.stack([tensors[name] for name in RUNNING_STATISTICS])[:, channels]


def _wide(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # that device has no float64


class _Window:
    """Some channels, over enough steps for a stall to show."""

    def __init__(self, call: CapturedCall, channels: list[int]) -> None:
        self.channels, self.steps, self.eps = channels, 0, call.eps
        self.length = max(_SHORTEST_WINDOW, _SETTLING / call.momentum)
        self.index = torch.tensor(channels, device=call.x.device)
        self.now = _wide(_both(call.vectors, self.index))
        self.gap, self.unmoved = torch.zeros_like(self.now), torch.zeros_like(self.now)

    def take(self, call: CapturedCall) -> None:
        axes = (*([0] if call.grouping.spans_batch else []), *range(2, call.x.ndim))
        var, mean = torch.var_mean(_wide(call.x[:, self.index]), axes)
        if not call.grouping.spans_batch:  # an instance norm tracks the average over its samples
            var, mean = var.mean(0), mean.mean(0)
        before, self.now = _wide(_both(call.vectors, self.index)), _wide(_both(call.outputs, self.index))
        exact = (before - self.gap).lerp_(torch.stack([mean, var]), call.momentum)
        self.gap = (self.now - exact).nan_to_num_(0, 0, 0)  # a NaN is reported on its own
        self.unmoved += self.now == before
        self.steps += 1

    def furthest(self, step: int) -> Drift:
        now, exact = self.now.cpu(), (self.now - self.gap).cpu()
        each = shifts(now, exact, self.eps).nan_to_num(0, 0, 0)
        at = divmod(int(each.argmax()), len(self.channels))
        is_stalled = float(self.unmoved[at]) > self.steps / 2
        figures = float(now[at]), float(exact[at])
        return Drift(
            float(each[at]), RUNNING_STATISTICS[at[0]], self.channels[at[1]], step, *figures, is_stalled
        )


class ExactCopy:
    def __init__(self) -> None:
        self._window: _Window | None = None
        self._worst: Drift | None = None
        self._next_channel = self._steps = self._last_step = 0

    @property
    def is_following(self) -> bool:
        return self._window is not None

    def take(self, call: CapturedCall, step: int) -> None:
        """Follow one update. The window ends by itself."""
        if self._window is None or self._window.index.device != call.x.device:
            self._window = _Window(call, self._channels(call))
        self._window.take(call)
        self._steps, self._last_step = self._steps + 1, step
        if self._window.steps >= self._window.length:
            self.read()
            self._window = None

    def _channels(self, call: CapturedCall) -> list[int]:
        """The one whose mean is hardest to hold, and the next few in turn."""
        (mean, var), width = rough_statistics(call), call.x.shape[1]
        count, start = min(width, math.ceil(_ELEMENTS / call.n)), self._next_channel
        self._next_channel += count
        likeliest = int((mean.square() / (var + call.eps)).nan_to_num(0).argmax())
        return list(dict.fromkeys([likeliest, *((start + k) % width for k in range(count))]))

    def read(self) -> float:
        """The shift now, in standard deviations."""
        if self._window is None:
            return 0.0
        now = self._window.furthest(self._last_step)
        self._worst = now if self._worst is None or now.shift > self._worst.shift else self._worst
        return now.shift

    def worst(self) -> Drift | None:
        self.read()
        return self._worst and replace(self._worst, steps_followed=self._steps)
