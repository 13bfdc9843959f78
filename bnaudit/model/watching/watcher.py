"""Deciding which calls to judge, and judging them, without the run's noticing."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from bnaudit.model.tracing.boundary import FarOffError, NoBatchNormError, reading, understood
from bnaudit.model.tracing.call import CapturedCall
from bnaudit.model.tracing.gradients import on_backward
from bnaudit.model.tracing.live import COMPILED, LiveCall, wrap_class_of
from bnaudit.model.watching.judging import has_gradients, is_finite, judge
from bnaudit.model.watching.layer import LayerWatch, Stream, Taken
from bnaudit.model.watching.naming import MOST_LAYERS, Names
from bnaudit.model.watching.non_finite import NonFiniteWatch
from bnaudit.model.watching.records import Moment
from bnaudit.ops import BATCH_NORM, OPS
from bnaudit.outputs import RUNNING_STATISTICS
from bnaudit.paths.cuda_device import device_versions
from bnaudit.results.workloads import Grading
from bnaudit.wording import counted, one_line

TIME_SHARE, FREE_SECONDS = 0.01, 0.5  # that sampling may take of a run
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

    def __init__(
        self, ops: Sequence[str], every: int | None, channels: int | None, now_and_then: Callable[[], None]
    ) -> None:
        self._every, self._channels, self._now_and_then = every, channels, now_and_then
        self._lock, self._process = threading.RLock(), os.getpid()
        self._names = Names(None, ops)
        self._unseen: dict[str, Unaudited] = {}
        self._streams = self._built = self._outside = 0
        self._unnamed = weakref.WeakSet[
            nn.Module
        ]()  # the layers that were built, and are in no model that ran
        self._has_model = False
        self._far_off_steps = Counter[str]()
        self.ops = ops
        self.far_off: dict[str, str] = {}  # the layers that may be broken, with why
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
            self._names = Names(model, self.ops)
            self._has_model = model is not None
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

    def built(self, op: str, module: nn.Module) -> None:
        if module not in self._unnamed and not self._names.knows(module) and not self._has_model:
            self._built += 1
            self._unnamed.add(module)
        wrap_class_of(op, module)

    def _note_named(self) -> None:
        for module in [module for module in self._unnamed if self._names.knows(module)]:
            self._built -= 1
            self._unnamed.discard(module)

    def missed(self, module: nn.Module | None, reason: str) -> None:
        site = self._names.site(module)
        self._note_named()
        if site and module is not None and len(self._unseen) < MOST_LAYERS:
            self._unseen[site.name] = Unaudited(site.name, site.kind, reason)
        elif site:
            self._unseen[COMPILED] = Unaudited("(compiled code)", "", COMPILED)

    def heard(self, live: LiveCall) -> None:
        call = live.call
        if os.getpid() != self._process or not call.x.numel():  # a forked worker has nobody to tell
            return
        if not (
            site := self._names.site(
                call.boundary,
                live.owned,
                call.training and call.boundary is None and OPS[call.op].has_running,
            )
        ):
            self._outside += 1
            return
        if site.name not in self.layers:
            self._note_named()
        if site.name not in self.layers and len(self.layers) >= MOST_LAYERS:
            self._unseen[""] = Unaudited("(further layers)", "", f"a run may have {MOST_LAYERS:,} layers")
            return
        layer = self.layers.get(site.name) or LayerWatch(site.name, site.kind, call.op)
        is_repeat = torch._C._current_graph_task_id() != -1
        kind = call.training, live.y.requires_grad, is_repeat, call.x.dtype, call.x.stride(1) == 1
        stream = layer.streams.get(kind) or Stream()
        try:
            call = call if call.boundary is None else self._settled(call, stream)
        except NoBatchNormError as error:
            self._unseen[site.name] = Unaudited(site.name, site.kind, str(error))
            if isinstance(error, FarOffError) and is_finite(call.x):
                self.far_off[site.name] = str(error)
                moment = Moment(self._far_off_steps[site.name], site.is_training)
                self._far_off_steps[site.name] += 1
                self.non_finite.forward(site, moment, call, lambda units: "")
            return
        self._streams += kind not in layer.streams
        self.layers[site.name], layer.streams[kind] = layer, stream
        moment = layer.count(site, call, is_new_step=not is_repeat, wants_gradients=live.y.requires_grad)
        self._follow_statistics(layer, call, moment)
        kernel, taken = _kernel_of(live), None
        if self._is_due(stream, moment):
            with self._charging(stream):
                self._judge(layer, stream.waiting)
                if call.boundary is not None:
                    call, stream.reading = understood(live.call, stream.reading)
                stream.due = moment.step + (self._every or LEAST_GAP)
                taken = stream.waiting = layer.take(call, kernel, moment, stream, self._channels)
                if not live.y.requires_grad:
                    self._judge(layer, taken)
            self.rank = distributed_rank() if self.rank is None else self.rank
            if not call.x.is_cpu and not self.devices:
                self.devices = device_versions(str(call.x.device))
        self.non_finite.forward(site, moment, call, partial(self._examine, layer, call, kernel, moment))

        # With no values, so that the graph does not hold them.
        blank = replace(
            call, x=torch.empty(call.x.shape, device="meta"), vectors={}, outputs={}, boundary=None
        )

        def arrived(dy: Tensor, gradients: dict[str, Tensor]) -> None:
            with self.quietly():
                if self._is_open:
                    self.non_finite.backward(site, moment, blank.op, dy, gradients)
                    self._add_gradients(layer, stream, taken, blank, {"dy": dy, **gradients})

        with torch.enable_grad():  # to find a leaf's node
            on_backward(live.y, live.inputs, arrived)
        self._now_and_then()

    def _settled(self, call: CapturedCall, stream: Stream) -> CapturedCall:
        """A layer at its boundary, by the formula that its first call of this kind showed."""
        if stream.reading is None:
            found, number = understood(call)
            if found.training and found.op == BATCH_NORM and distributed_rank() is not None:
                raise NoBatchNormError(_SHARED)
            stream.reading = number
        return reading(call, stream.reading)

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
        self,
        layer: LayerWatch,
        stream: Stream,
        taken: Taken | None,
        whole: CapturedCall,
        gradients: dict[str, Tensor],
    ) -> None:
        if taken is None or taken.call is None:
            return
        with self._charging(stream):
            shaped = {n: g.reshape(whole.x.shape if n in ("dy", "dx") else -1) for n, g in gradients.items()}
            few = whole.cut(shaped, taken.channels)
            taken.call = replace(taken.call, dy=few.pop("dy"), outputs=taken.call.outputs | few)
            if few and not has_gradients(
                taken.call
            ):  # as when loss scaling starts, so they are still to be judged
                stream.due = 0
            self._judge(layer, taken)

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
        if self._built:
            reason = f"the script built {self._built:,} more, which never ran, or only in TorchScript"
            named["built"] = Unaudited("(other layers)", "", reason)
        if self._outside:
            named["outside"] = Unaudited(
                "(other models)", "", f"{counted(self._outside, 'call')} came from outside the watched model"
            )
        return list(named.values())
