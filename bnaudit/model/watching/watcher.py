"""Deciding which calls to judge, and judging them, without the run's noticing."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bnaudit.machine import keeping_subnormals
from bnaudit.measure.scorer import warm_up
from bnaudit.model.casting import HALVES
from bnaudit.model.records import Unaudited
from bnaudit.model.tracing.boundary import NoBatchNormError, understood
from bnaudit.model.tracing.call import CapturedCall, channels_of
from bnaudit.model.tracing.gradients import on_backward
from bnaudit.model.tracing.live import COMPILED, LiveCall, wrap_class_of
from bnaudit.model.watching.judging import is_finite, judge
from bnaudit.model.watching.layer import LayerWatch, Stream, Taken
from bnaudit.model.watching.naming import MOST_LAYERS, Names
from bnaudit.model.watching.non_finite import NonFiniteWatch
from bnaudit.model.watching.records import Moment
from bnaudit.outputs import RUNNING_STATISTICS
from bnaudit.paths.cuda_device import device_versions
from bnaudit.results.workloads import Grading
from bnaudit.wording import one_line

TIME_SHARE, FREE_SECONDS = 0.015, 0.5  # that sampling may take of a run
LEAST_GAP = 4  # steps between two samples of a layer
_FOLLOWED_AT_ONCE = 4  # layers with fp32 statistics, which hardly ever stall
_MOST_TROUBLES = 5
_NEVER = "no call of it was seen: it never ran, or only in TorchScript, compiled code or another process"
_SHARED = "its statistics may be those of every rank"


@dataclass(frozen=True, eq=False)
class WorstCall:
    grading: Grading
    layer: str
    taken: Taken
    call: CapturedCall


def _kernel_of(live: LiveCall) -> str:
    node = "" if live.y.grad_fn is None else live.y.grad_fn.name()
    return (
        "cuDNN" if node.startswith("Cudnn") else "MIOpen" if node.startswith("Miopen") else live.call.kernel
    )


def distributed_rank() -> int | None:
    group = torch.distributed
    is_one_of_several = group.is_available() and group.is_initialized() and group.get_world_size() > 1
    return group.get_rank() if is_one_of_several else None


class Watcher:
    """A listener to bnaudit.model.tracing.live. `now_and_then` is called between calls."""

    def __init__(self, every: int | None, channels: int | None, now_and_then: Callable[[], None]) -> None:
        self._every, self._channels, self._now_and_then = every, channels, now_and_then
        self._lock, self._process = threading.RLock(), os.getpid()
        self._names = Names(None)
        self._unseen: dict[str, Unaudited] = {}
        self._streams = self._built = 0
        self._is_open = True
        self.started, self.seconds = time.perf_counter(), 0.0  # and how long was ours
        self.layers: dict[str, LayerWatch] = {}
        self.non_finite = NonFiniteWatch()
        self.worst: WorstCall | None = None
        self.troubles: list[str] = []
        self.rank: int | None = None
        self.devices: dict[str, str] = {}

    def start(self, model: nn.Module | None) -> None:
        self.started = time.perf_counter()
        with self.quietly():
            self._names = Names(model)
            warm_up()  # or the first layer's share of the time would go on loading the scorer

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Hide our operators from autograd and the user's modes."""
        with self._lock, torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Also keep our errors out of the user's loop."""
        with self.unnoticed():
            started = time.perf_counter()
            try:
                yield
            except Exception as error:
                if len(self.troubles) < _MOST_TROUBLES and one_line(error) not in self.troubles:
                    self.troubles.append(one_line(error))
            finally:
                self.seconds += time.perf_counter() - started

    def built(self, module: nn.Module) -> None:
        self._built += 1
        wrap_class_of(module)

    def missed(self, module: nn.Module | None, reason: str) -> None:
        site = self._names.site(module)
        if site and module is not None and len(self._unseen) < MOST_LAYERS:
            self._unseen[site.name] = Unaudited(site.name, site.kind, reason)
        elif site:
            self._unseen[COMPILED] = Unaudited("(compiled code)", "", COMPILED)

    def heard(self, live: LiveCall) -> None:
        call = live.call
        if os.getpid() != self._process or not call.x.numel():  # a forked worker has nobody to tell
            return
        if not (site := self._names.site(call.boundary, live.owned, call.training and not call.boundary)):
            return
        if site.name not in self.layers and len(self.layers) >= MOST_LAYERS:
            self._unseen[""] = Unaudited("(further layers)", "", f"a run may have {MOST_LAYERS:,} layers")
            return
        layer = self.layers.get(site.name) or LayerWatch(site.name, site.kind)
        is_repeat = torch._C._current_graph_task_id() != -1
        kind = call.training, live.y.requires_grad, is_repeat, call.x.dtype, call.x.stride(1) == 1
        stream = layer.streams.get(kind) or Stream()
        try:
            call = call if call.boundary is None else self._settled(call, stream)
        except NoBatchNormError as error:
            self._unseen[site.name] = Unaudited(site.name, site.kind, str(error))
            return
        self._streams += kind not in layer.streams
        self.layers[site.name], layer.streams[kind] = layer, stream
        moment = layer.count(site, call, is_new_step=not is_repeat, wants_gradients=live.y.requires_grad)
        self._follow_statistics(layer, call, moment)
        kernel, taken = _kernel_of(live), None
        if self._is_due(stream, moment):
            with self._charging(stream):
                self._judge(layer, stream.waiting)
                exact = call if call.boundary is None else understood(live.call, stream.formula)
                stream.due = moment.step + (self._every or LEAST_GAP)
                taken = stream.waiting = layer.take(exact, kernel, moment, stream, self._channels)
                if not live.y.requires_grad:
                    self._judge(layer, taken)
            self.rank = distributed_rank() if self.rank is None else self.rank
            if not call.x.is_cpu and not self.devices:
                self.devices = device_versions(str(call.x.device))
        self.non_finite.forward(site, moment, call, partial(self._examine, layer, call, kernel, moment))

        def arrived(dy: Tensor, gradients: dict[str, Tensor]) -> None:
            with self.quietly():
                if self._is_open:
                    self.non_finite.backward(site, moment, dy, gradients)
                    self._add_gradients(layer, stream, taken, dy, gradients)

        with torch.enable_grad():  # to find a leaf's node
            on_backward(live.y, live.inputs, arrived)
        self._now_and_then()

    def _settled(self, call: CapturedCall, stream: Stream) -> CapturedCall:
        """A layer at its boundary, by the formula that its first call of this kind showed."""
        if stream.formula is None:
            found = understood(call)
            if found.training and distributed_rank() is not None:
                raise NoBatchNormError(_SHARED)
            stream.formula = replace(found, x=torch.empty(0), vectors={}, outputs={}, boundary=None)
        return replace(
            call, training=stream.formula.training, relu=stream.formula.relu, eps=stream.formula.eps
        )

    def _follow_statistics(self, layer: LayerWatch, call: CapturedCall, moment: Moment) -> None:
        if not call.outputs.keys() >= set(RUNNING_STATISTICS) or call.n < 2 or not call.momentum:
            return
        copy = layer.exact_copy
        if not copy.is_following and call.outputs["running_mean"].dtype not in HALVES:
            # Those that have waited longest go first.
            waiting = sorted(self.layers.values(), key=lambda each: each.rests_until)[:_FOLLOWED_AT_ONCE]
            if layer not in waiting:
                return
        copy.take(call, moment.step)
        layer.rests_until = layer.rests_until if copy.is_following else moment.step + 1

    def _is_due(self, stream: Stream, moment: Moment) -> bool:
        allowed = FREE_SECONDS + TIME_SHARE * (time.perf_counter() - self.started)
        return moment.step >= stream.due and (bool(self._every) or stream.seconds <= allowed / self._streams)

    @contextmanager
    def _charging(self, stream: Stream) -> Iterator[None]:
        started = time.perf_counter()
        yield
        stream.seconds += time.perf_counter() - started

    def _add_gradients(
        self, layer: LayerWatch, stream: Stream, taken: Taken | None, dy: Tensor, gradients: dict[str, Tensor]
    ) -> None:
        if taken is None or taken.call is None:
            return
        with self._charging(stream):
            shaped = {name: g if name == "dx" else g.flatten() for name, g in gradients.items()}
            few = {name: channels_of(gradient, taken.channels) for name, gradient in shaped.items()}
            dy = channels_of(dy, taken.channels)
            taken.call = replace(taken.call, dy=dy, outputs=taken.call.outputs | few)
            self._judge(layer, taken)
            if not is_finite(dy):  # as when loss scaling starts, so the gradients are still to be judged
                stream.due = 0

    def _judge(self, layer: LayerWatch, taken: Taken | None) -> Grading | None:
        if taken is None or taken.call is None:
            return None
        call, taken.call = taken.call, None
        with keeping_subnormals(), np.errstate(all="ignore"):
            judged = judge(call)
        grading = layer.record(taken, judged)
        if judged and grading and (self.worst is None or grading.rank > self.worst.grading.rank):
            self.worst = WorstCall(grading, layer.name, taken, judged.call)
        return grading

    def _examine(
        self, layer: LayerWatch, call: CapturedCall, kernel: str, moment: Moment, channels: list[int]
    ) -> str:
        taken = layer.take(call, kernel, moment, Stream(), channels)
        taken.overflowed = True
        if not (grading := self._judge(layer, taken)):
            return ""
        if grading.trouble == "overflow":
            fmt = taken.facts["dtype" if grading.output == "y" else "params"]
            return f": the exact answer is too large for {fmt}"
        return ": the exact answer is finite, so this is the kernel's fault"

    def finish(self) -> None:
        with self.quietly():
            self.non_finite.finish()
        for layer in self.layers.values():
            for stream in layer.streams.values():
                with self.quietly():
                    self._judge(layer, stream.waiting)
        self._is_open = False

    def unseen(self) -> list[Unaudited]:
        named = dict(self._unseen)
        for name, kind in self._names.expected.items():
            if name not in self.layers:
                reason = _SHARED if "SyncBatchNorm" in kind else COMPILED if COMPILED in named else _NEVER
                named.setdefault(name, Unaudited(name, kind, reason))
        if self._built and not self._names.expected and not named:
            return [Unaudited("(every layer)", "", _NEVER)]
        return list(named.values())
